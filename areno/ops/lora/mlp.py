"""A gated MLP with frozen weights and adapters on both sides, which touches its wide tensors as seldom as it can.

    t1 = x a1ᵀ    [gate, up] = x W1ᵀ + t1 b1ᵀ    h = f(gate) · up    t2 = h a2ᵀ    y = h W2ᵀ + t2 b2ᵀ

Every product with b1 or a2, forward and backward, happens inside the gate's kernels. h is not kept.
With FP8 weights, the frozen part of [gate, up] is kept in FP8 too: it is most of a step's activations.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from areno.ops.frozen import FrozenWeight
from areno.ops.frozen.fp8 import Fp8, quantize_rows
from areno.ops.lora.gate_kernels import gate_backward, gate_forward
from areno.ops.rebuild import restored, to_save


class LoraGate(torch.autograd.Function):
    """From x to (h, t2). The gradient that comes back for h is its frozen part, dy W2."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, w1: FrozenWeight, a1: Tensor, b1: Tensor, a2: Tensor, activation: str
    ) -> tuple[Tensor, Tensor]:
        t1 = x @ a1.T
        frozen_gate_up = w1.forward(x)
        gate_up, scales = quantize_rows(frozen_gate_up) if isinstance(w1, Fp8) else (frozen_gate_up, None)
        ctx.save_for_backward(gate_up, scales, t1, a1, b1, a2, *to_save(ctx, x))
        ctx.w1, ctx.activation = w1, activation
        return gate_forward(frozen_gate_up, t1, b1, a2, activation)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dh: Tensor, dt2: Tensor) -> tuple[Tensor | None, ...]:
        gate_up, scales, t1, a1, b1, a2, *x = ctx.saved_tensors
        dgate_up, dt1, db1, da2 = gate_backward(gate_up, scales, t1, b1, a2, dh, dt2, ctx.activation)
        da1 = dt1.T @ restored(ctx, x)
        dx = ctx.w1.backward(dgate_up, dt1, a1) if ctx.needs_input_grad[0] else None
        return dx, None, da1, db1, da2, None


class LoraDown(torch.autograd.Function):
    """From (h, t2) to y. It holds its thin operands itself, so a checkpointed layer's second run stops before it."""

    @staticmethod
    def forward(ctx: Any, h: Tensor, t2: Tensor, w2: FrozenWeight, b2: Tensor) -> Tensor:
        ctx.w2, ctx.t2, ctx.b2 = w2, t2.detach(), b2.detach()
        return w2.forward(h, t2, b2.T)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.w2.backward(dy), dy @ ctx.b2, None, dy.T @ ctx.t2
