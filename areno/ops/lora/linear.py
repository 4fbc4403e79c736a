"""y = x Wᵀ + (x aᵀ) bᵀ with W frozen. b a is never added to W, where small updates would round away."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from areno.ops.backend import rows_of
from areno.ops.frozen import FrozenWeight
from areno.ops.rebuild import Source


class LoraLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, source: Source | None, weight: FrozenWeight, a: Tensor | None, b: Tensor | None
    ) -> Tensor:
        ctx.weight = weight
        if a is None or b is None:
            return weight.forward(x)
        t = x @ a.T
        ctx.save_for_backward(t, a, b, *kept_input(ctx, x, source))
        return weight.forward(x, t, b.T)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        if not (saved := ctx.saved_tensors):
            return ctx.weight.backward(dy), None, None, None, None
        t, a, b, *kept = saved
        dt, db = dy @ b, dy.T @ t
        da = dt.T @ saved_input(ctx, kept)
        return ctx.weight.backward(dy, dt, a) if ctx.needs_input_grad[0] else None, None, None, da, db


def kept_input(ctx: Any, x: Tensor, source: Source | None) -> Sequence[Any]:
    """What to save for `saved_input`."""
    ctx.rebuild = source and source.rebuild
    return source.tensors if source else (x,)


def saved_input(ctx: Any, kept: Sequence[Tensor]) -> Tensor:
    return rows_of(ctx.rebuild(*kept)) if ctx.rebuild else kept[0]
