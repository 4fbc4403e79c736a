"""Hyper-connections for a model that was built without them."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from areno.layers.streams.hyper_connection import average
from areno.ops import mhc

Branch = tuple[str, ...]
"""The children of a layer that make up one residual branch, in the order in which they run."""

EPS = 1e-10
"""Keeps Sinkhorn from 0 / 0. The published 1e-6 shrinks the streams at every site, which shows in the logits."""
INITIAL_SCALE = 0.01
INITIAL_DIAGONAL = 4.0
"""The logit by which a stream prefers itself. With four streams it keeps 95% at each site."""


class Site(nn.Module):
    """A site's mixing parameters. They start where, given equal streams, the site is a plain residual connection.

    So fn is 0, post is 1, and the pre weights sum to 1. These are uneven, and turn with the site's `number`: with even
    ones every stream would get the same gradient, and they could never part.
    """

    def __init__(self, n: int, width: int, number: int, device: torch.device) -> None:
        super().__init__()
        shares = torch.arange(1, n + 1, dtype=torch.float64, device="cpu").roll(number)
        comb = INITIAL_DIAGONAL * torch.eye(n, device="cpu")
        base = torch.cat([torch.logit(shares / shares.sum()), torch.zeros_like(shares), comb.flatten()])
        self.fn = nn.Parameter(torch.zeros(len(base), n * width, dtype=torch.float32, device=device))
        self.base = nn.Parameter(base.to(device, torch.float32))
        self.scale = nn.Parameter(torch.full((3,), INITIAL_SCALE, dtype=torch.float32, device=device))

    def forward(self, X: Tensor, keep: bool) -> tuple[Tensor, Tensor, Tensor]:
        return mhc.pre(X, self.fn, self.scale, self.base, eps=EPS, keep=keep)


class StreamedLayer(nn.Module):
    """Mixed into the class of a decoder layer, so that the layer keeps its place and the names of its weights.

    A layer whose two `branches` are known has a site around each. Any other has one site around all that it adds to
    its input. The first layer makes the streams, and the last averages them.
    """

    streams: int
    branches: tuple[Branch, Branch] | None
    is_first: bool
    is_last: bool
    starts_block: bool
    arguments: tuple[str, ...]
    """The names of the original forward's arguments after the hidden states."""
    attn_hc: Site
    ffn_hc: Site
    layer_hc: Site

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        X, others = mhc.expand(hidden_states, self.streams) if self.is_first else hidden_states, None
        if self.branches is None:
            u, post, comb = self.layer_hc(X, self.starts_block)
            output = super().forward(u, *args, **kwargs)
            if isinstance(output, tuple):
                output, *others = output
            X = mhc.post(output - u, X, post, comb)
        else:
            attention, mlp = self.branches
            u, post, comb = self.attn_hc(X, self.starts_block)
            X = mhc.post(
                run(self, attention, u, dict(zip(self.arguments, args, strict=False), **kwargs)), X, post, comb
            )
            u, post, comb = self.ffn_hc(X, False)
            X = mhc.post(run(self, mlp, u, {}), X, post, comb)
        X = average(X) if self.is_last else X
        return X if others is None else (X, *others)


@cache
def with_streams(original: type) -> type:
    return type(f"Streamed{original.__name__}", (StreamedLayer, original), {})


def run(layer: nn.Module, branch: Branch, x: Tensor, kwargs: dict[str, Any]) -> Tensor:
    """What a branch adds to the residual. The attention gets the layer's `kwargs`."""
    for name in branch:
        child = getattr(layer, name)
        x = child(hidden_states=x, **kwargs) if name in ("self_attn", "attn") else child(x)
        x = x[0] if isinstance(x, tuple) else x
    multiplier = getattr(layer, "residual_multiplier", 1.0)
    return x if multiplier == 1 else x * multiplier
