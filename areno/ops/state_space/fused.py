"""`ssd` on the kernels. The forward pass is one sweep that writes nothing but y.

The backward pass rebuilds the states at the chunk borders, gets the gradients of B, C and the decay from them, lets
them go, and only then sweeps back for dx. Its scratch memory and dx are never held together.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from areno.ops.state_space.arguments import Steps
from areno.ops.state_space.borders import entering_states, swap_for_gradients
from areno.ops.state_space.decay import Decay, decay, decay_backward
from areno.ops.state_space.groups import group_gradient
from areno.ops.state_space.pairs import pair_gradients
from areno.ops.state_space.scan import scan
from areno.ops.state_space.tiles import Tiling, as_rows, tiling

_PROGRAMS = 256  # enough to fill a large GPU


class FusedSSD(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        dt: Tensor,
        A: Tensor,
        B: Tensor,
        C: Tensor,
        D: Tensor | None,
        bias: Tensor | None,
        initial: Tensor | None,
        seq_idx: Tensor | None,
        steps: Steps,
        return_final: bool,
    ) -> tuple[Tensor, Tensor | None]:
        x, dt, B, C = as_rows(x), as_rows(dt), as_rows(B), as_rows(C)
        A, D, bias, initial, seq_idx = (None if t is None else t.contiguous() for t in (A, D, bias, initial, seq_idx))
        (b, _, h, p), n = x.shape, B.shape[3]
        sizes = tiling(p, n, x.dtype)
        decays = decay(dt, A, bias, seq_idx, steps, sizes.chunk)
        final = x.new_empty(b, h, p, n, dtype=torch.float32) if return_final else None
        y = scan(C, B, x, decays, D, initial, final, sizes, reverse=False)
        ctx.save_for_backward(x, dt, A, B, C, D, bias, initial, *decays)
        ctx.steps, ctx.sizes = steps, sizes
        return y, final

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor, d_final: Tensor | None) -> tuple[Tensor | None, ...]:
        x, dt, A, B, C, D, bias, initial, *saved = ctx.saved_tensors
        decays, sizes, dy = Decay(*saved), ctx.sizes, as_rows(dy)
        d_final = None if d_final is None else d_final.contiguous()
        dB, dC, shares = _through_the_states(x, dy, B, C, decays, initial, d_final, sizes)
        ddt, per_head = decay_backward(dt, A, bias, ctx.steps, *shares)
        del shares
        d_initial = None if initial is None else torch.empty_like(initial)
        dx = scan(B, C, dy, decays, D, d_final, d_initial, sizes, reverse=True)
        dA, d_bias, dD = per_head.unbind()
        return dx, ddt, dA, dB, dC, None if D is None else dD, None if bias is None else d_bias, d_initial, *[None] * 3


def _through_the_states(
    x: Tensor,
    dy: Tensor,
    B: Tensor,
    C: Tensor,
    decays: Decay,
    initial: Tensor | None,
    d_final: Tensor | None,
    sizes: Tiling,
) -> tuple[Tensor, Tensor, tuple[Tensor, Tensor, Tensor, Tensor]]:
    """dB, dC, and the four kinds of share that `decay_backward` takes."""
    (b, length, h, _), g = x.shape, B.shape[2]
    # A program goes through `share` heads: all of a group, unless there are too few tokens to keep the GPU busy.
    splits = min(-(-_PROGRAMS // (b * g * -(-length // sizes.tile))), 8)
    share = -(-h // g // splits)
    d_scores, inside = pair_gradients(x, dy, B, C, decays, share, sizes._replace(stages=3))
    states = entering_states(B, x, decays, initial, sizes._replace(stages=3))
    dC, incoming = group_gradient(C, B, dy, decays, states, d_scores, share, sizes._replace(stages=3), reverse=False)
    crossing = swap_for_gradients(states, C, dy, decays, d_final, sizes._replace(stages=3))
    dB, outgoing = group_gradient(B, C, x, decays, states, d_scores, share, sizes._replace(stages=3), reverse=True)
    return dB, dC, (inside, incoming, outgoing, crossing)
