"""Gemma's attention inside an image, whose tokens also see those after them.

The causal kernels serve all of a packed row. PyTorch's SDPA then takes each image's queries again, over the keys of its
document up to the image's end. No mask spans the row, so the cost stays linear in the number of documents.
"""

from contextlib import nullcontext
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import sdpa_kernel

from areno.ops.attention.reference import ANY_LENGTH


@dataclass(frozen=True)
class TwoWay:
    """The images of one packed row. The host has to know them, so a CUDA graph cannot record this."""

    spans: tuple[tuple[int, int, int], ...]
    """For each, in order: where its document starts, where it starts, and where it ends."""
    in_global_layers: bool
    """Gemma 3 attends so in every layer, and Gemma 4 only in those with a sliding window."""

    def corrected(
        self, causal: Tensor, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None, dropout: float
    ) -> Tensor:
        """From causal attention's output. All are [1, length, heads, dim]. A window limits only what came before."""
        if not self.spans or not (window or self.in_global_layers):
            return causal
        pieces, done, group = [], 0, q.shape[2] // k.shape[2]
        for document, start, end in self.spans:
            first, visible = max(document, start - (window or end) + 1), None
            if window and end - first > window:
                places = torch.arange(first, end, device=q.device)
                visible = places > places[start - first :, None] - window
            queries = q[:, start:end].transpose(1, 2)
            keys, values = (x[:, first:end].transpose(1, 2).repeat_interleave(group, 1) for x in (k, v))
            with sdpa_kernel(ANY_LENGTH) if q.is_cuda else nullcontext():
                out = F.scaled_dot_product_attention(queries, keys, values, visible, dropout, scale=scale)
            pieces += [causal[:, done:start], out.transpose(1, 2).to(causal.dtype)]
            done = end
        return torch.cat([*pieces, causal[:, done:]], 1)
