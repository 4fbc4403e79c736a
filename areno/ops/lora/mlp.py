"""A gated MLP with frozen weights and adapters on both sides, which touches its wide tensors as seldom as it can.

    t1 = x a1ᵀ    [gate, up] = x W1ᵀ + t1 b1ᵀ    h = f(gate) · up    t2 = h a2ᵀ    y = h W2ᵀ + t2 b2ᵀ

Every product with b1 or a2, forward and backward, happens inside the gate's kernels. h is not kept.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from areno.ops.frozen import FrozenWeight
from areno.ops.lora.gate_kernels import gate_backward, gate_forward


class LoraMLP(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, w1: FrozenWeight, a1: Tensor, b1: Tensor, w2: FrozenWeight, a2: Tensor, b2: Tensor,
        activation: str,
    ) -> Tensor:  # fmt: skip
        t1 = x @ a1.T
        frozen_gate_up = w1.forward(x)
        h, t2 = gate_forward(frozen_gate_up, t1, b1, a2, activation)
        ctx.save_for_backward(x, frozen_gate_up, t1, t2, a1, b1, a2, b2)
        ctx.w1, ctx.w2, ctx.activation = w1, w2, activation
        return w2.forward(h, t2, b2.T)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, frozen_gate_up, t1, t2, a1, b1, a2, b2 = ctx.saved_tensors
        dt2, db2 = dy @ b2, dy.T @ t2
        dgate_up, dt1, db1, da2 = gate_backward(frozen_gate_up, t1, b1, a2, ctx.w2.backward(dy), dt2, ctx.activation)
        da1 = dt1.T @ x
        dx = ctx.w1.backward(dgate_up, dt1, a1) if ctx.needs_input_grad[0] else None
        return dx, None, da1, db1, None, da2, db2, None
