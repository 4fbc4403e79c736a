"""y = gate(x) Wᵀ + b with W trained. W's gradient needs gate(x), which the gate's backward kernel finds on its way."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from areno.ops.activation.kernels import launch
from areno.ops.activation.reference import Gate


class GatedLinear(Function):
    """x is [rows, 2 width]. All tensors have one dtype."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, gate: Gate) -> Tensor:
        ctx.gate = gate
        ctx.save_for_backward(x, weight)
        return F.linear(launch(x, None, gate), weight, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), needs_bias = ctx.saved_tensors, ctx.needs_input_grad[2]
        hidden = dy @ weight  # first its gradient, and then itself
        dx = launch(x, hidden, ctx.gate, rebuilds=True)
        return dx, dy.T @ hidden, dy.sum(0) if needs_bias else None, None
