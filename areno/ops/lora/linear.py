"""y = x Wᵀ + (x aᵀ) bᵀ with W frozen. b a is never added to W, where small updates would round away."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from areno.ops.frozen import FrozenWeight
from areno.ops.rebuild import restored, to_save


class LoraLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: FrozenWeight, a: Tensor | None, b: Tensor | None) -> Tensor:
        ctx.weight = weight
        if a is None or b is None:
            return weight.forward(x)
        t = x @ a.T
        ctx.save_for_backward(t, a, b, *to_save(ctx, x))
        return weight.forward(x, t, b.T)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        if not (saved := ctx.saved_tensors):
            return ctx.weight.backward(dy), None, None, None
        t, a, b, *x = saved
        dt, db = dy @ b, dy.T @ t
        da = dt.T @ restored(ctx, x)
        return ctx.weight.backward(dy, dt, a) if ctx.needs_input_grad[0] else None, None, da, db
