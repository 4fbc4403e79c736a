"""Causal attention in plain PyTorch, one document at a time."""

import torch
import torch.nn.functional as F
from torch import Tensor

from areno.ops.attention.documents import Documents
from areno.ops.backend import widen


def causal_attention(
    q: Tensor, k: Tensor, v: Tensor, documents: Documents | None, scale: float,
    window: int | None = None, softcap: float | None = None, sinks: Tensor | None = None, dropout: float = 0.0,
) -> Tensor:  # fmt: skip
    if documents is None or q.numel() == 0:
        return _attend(q, k, v, scale, window, softcap, sinks, dropout)
    lengths = [n for row in documents.seq_idx for n in row.unique_consecutive(return_counts=True)[1].tolist()]
    pieces = zip(*(x.flatten(0, 1)[None].split(lengths, 1) for x in (q, k, v)), strict=True)
    out = torch.cat([_attend(q, k, v, scale, window, softcap, sinks, dropout) for q, k, v in pieces], 1)
    return out.reshape(*q.shape[:-1], -1)


def _attend(
    q: Tensor, k: Tensor, v: Tensor, scale: float,
    window: int | None, softcap: float | None, sinks: Tensor | None, dropout: float,
) -> Tensor:  # fmt: skip
    length, group = q.shape[1], q.shape[2] // k.shape[2]
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    if softcap is None and sinks is None and (window is None or length <= window):
        out = F.scaled_dot_product_attention(q, k, v, None, dropout, True, scale=scale, enable_gqa=group > 1)
        return out.transpose(1, 2)
    scores = widen(q) @ widen(k).repeat_interleave(group, 1).mT * scale
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    visible = torch.ones(length, length, dtype=torch.bool, device=q.device).tril().triu(1 - (window or length))
    scores = widen(scores).masked_fill(~visible, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:-1], 1)], -1)
    weights = F.dropout(scores.softmax(-1)[..., :length], dropout)
    return (weights @ widen(v).repeat_interleave(group, 1)).to(q.dtype).transpose(1, 2)
