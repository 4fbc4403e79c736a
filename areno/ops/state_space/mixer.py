"""All of a Mamba-2 mixer between its two projections, as one node of the graph: convolution, scan and gated norm.

The kernels are those of the three public ops. Joined, they write their gradients straight into slices of the
projection's gradient, which autograd would otherwise concatenate twice, and the host handles a dozen fewer nodes.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from areno.ops.backend import dense
from areno.ops.convolution import kernels as convolution
from areno.ops.gated_norm import kernels as gated_norm
from areno.ops.gated_norm.reference import Norm
from areno.ops.state_space import fused
from areno.ops.state_space.arguments import Steps
from areno.ops.state_space.decay import Decay
from areno.ops.state_space.fused import Operands


class Layout(NamedTuple):
    """A projected token is [gate: h p | x: h p | B: g n | C: g n | dt: h]."""

    h: int
    p: int
    g: int
    n: int

    def split(self, projected: Tensor) -> tuple[Tensor, ...]:
        """The gate; x, B and C together; and dt."""
        return projected.split_with_sizes([self.h * self.p, self.h * self.p + 2 * self.g * self.n, self.h], 2)

    def operands(self, xBC: Tensor, dt: Tensor, *per_head: Tensor) -> Operands:
        b, length, _ = xBC.shape
        x, B, C = xBC.split_with_sizes([self.h * self.p, self.g * self.n, self.g * self.n], 2)
        shared = (b, length, self.g, self.n)
        return Operands(x.view(b, length, self.h, self.p), dt, B.view(shared), C.view(shared), *per_head)


class FusedMixer(torch.autograd.Function):
    """`mask` [b, l, 1] zeroes the convolution's output at padding. `taps` is its weight, [channels, 1, width]."""

    @staticmethod
    def forward(
        ctx: Any, projected: Tensor, taps: Tensor, offset: Tensor | None, A_log: Tensor, D: Tensor, bias: Tensor,
        weight: Tensor | None, mask: Tensor | None, seq_idx: Tensor | None, layout: Layout, steps: Steps, norm: Norm,
    ) -> Tensor:  # fmt: skip
        projected, taps, offset, D, bias, weight, seq_idx = map(
            dense, (projected, taps.flatten(1), offset, D, bias, weight, seq_idx)
        )
        gate, raw, dt = layout.split(projected)
        xBC = convolution.forward(raw, taps, offset, seq_idx, silu=True)
        if mask is not None:
            xBC *= mask
        A = A_log.float().exp().neg_()
        y, decays = fused.forward(ctx, layout.operands(xBC, dt, A, D, bias), seq_idx, steps, None)
        ctx.save_for_backward(projected, taps, offset, A, D, bias, weight, mask, seq_idx, xBC, y, *decays)
        ctx.options = layout, norm
        return gated_norm.forward(y.flatten(2), gate, weight, norm)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        projected, taps, offset, A, D, bias, weight, mask, seq_idx, xBC, y, *decays = ctx.saved_tensors
        (layout, norm), wanted = ctx.options, ctx.needs_input_grad
        d_projected, d_xBC = torch.empty_like(projected), torch.empty_like(xBC)
        (gate, raw, dt), (d_gate, d_raw, ddt) = layout.split(projected), layout.split(d_projected)

        dy, d_weight = gated_norm.backward(y.flatten(2), gate, weight, norm, upstream, d_gate, wanted[6])
        given, into = layout.operands(xBC, dt, A, D, bias), layout.operands(d_xBC, ddt)
        d = fused.backward(ctx, given, Decay(*decays), dy.view(y.shape), None, into, any(wanted[3:6]))
        if mask is not None:
            d_xBC *= mask
        d_taps, d_offset = convolution.backward(raw, taps, offset, seq_idx, True, d_xBC, d_raw, any(wanted[1:3]))
        d_taps, dA_log = None if d_taps is None else d_taps[:, None], None if d.A is None else d.A * A
        return d_projected, d_taps, d_offset, dA_log, d.D, d.bias, d_weight, *[None] * 5
