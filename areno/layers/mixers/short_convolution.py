"""The gated short convolution, which most of LFM's layers have in place of attention."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from areno.layers.linear import project
from areno.layers.role import Role, has_cache, has_foreign_forward, stock
from areno.ops import decoding
from areno.ops.attention.documents import tiles_of
from areno.ops.convolution import causal_conv1d
from areno.ops.convolution.branches import convolution_along_branches
from areno.ops.picks import pick


@dataclass(frozen=True)
class ShortConvolution(Role):
    """out_proj(C · conv(B · x)), where `in_proj` gives B, C and x. The convolution stops at document borders."""

    name = "short convolution"

    def objection(self, module: Any) -> str | None:
        return "its convolution is offloaded" if has_foreign_forward(module.conv) else None

    def reach(self, module: Any) -> int:
        return module.conv.weight.shape[2] - 1

    def forward(self, module: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if args or has_cache(kwargs):
            return stock(module)(hidden_states, *args, **kwargs)
        documents = kwargs.get("documents")
        seq_idx = kwargs.get("seq_idx") if documents is None else documents.seq_idx
        if (mask := kwargs.get("attention_mask")) is not None:
            hidden_states = hidden_states * mask[..., None].bool()
        b, c, x = project(hidden_states, module.in_proj).chunk(3, -1)
        taps = module.conv.weight[:, 0]
        if continuation := kwargs.get("continuation"):
            mixed = decoding.convolve(b * x, taps, module.conv.bias, continuation, silu=False)
        elif tiles := tiles_of(documents):
            mixed = pick(convolution_along_branches(b * x, taps, module.conv.bias, tiles, silu=False), tiles.collected)
        else:
            mixed = causal_conv1d(b * x, taps, module.conv.bias, seq_idx=seq_idx, activation=None)
        return project(c * mixed, module.out_proj)
