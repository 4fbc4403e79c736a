"""y = x Wᵀ + b with W trained. Autograd would keep x for W's gradient; this keeps only what x is rebuilt from."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from areno.ops.rebuild import restored, to_save


class TrainedLinear(Function):
    """All arguments have one dtype."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(weight, *to_save(ctx, x))
        return F.linear(x, weight, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (weight, *x), (needs_x, needs_weight, needs_bias) = ctx.saved_tensors, ctx.needs_input_grad
        dweight = dy.T @ restored(ctx, x) if needs_weight else None
        return dy @ weight if needs_x else None, dweight, dy.sum(0) if needs_bias else None
