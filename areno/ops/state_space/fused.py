"""`ssd` on the kernels. The forward pass is one sweep that writes nothing but y.

The backward pass rebuilds the states at the chunk borders, gets the gradients of B, C and the decay from them, lets
them go, and only then sweeps back for dx. Its scratch memory and dx are never held together.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from areno.ops.backend import ceil_div
from areno.ops.state_space.arguments import Steps
from areno.ops.state_space.borders import entering_states, swap_for_gradients
from areno.ops.state_space.decay import Decay, decay, decay_backward
from areno.ops.state_space.groups import group_gradient
from areno.ops.state_space.pairs import pair_gradients
from areno.ops.state_space.scan import scan
from areno.ops.state_space.tiles import Tiling, as_rows, tiling

_PROGRAMS = 256  # enough to fill a large GPU


class Operands(NamedTuple):
    """The differentiable arguments of `ssd`, or their gradients. The first four may be slices of wider rows."""

    x: Any = None
    dt: Any = None
    B: Any = None
    C: Any = None
    A: Any = None
    D: Any = None
    bias: Any = None
    initial: Any = None


def forward(given: Operands, seq_idx: Tensor | None, steps: Steps, final: Tensor | None = None) -> tuple[Tensor, Decay]:
    """y, and what the backward pass wants kept."""
    x, dt, B, C, A, D, bias, initial = given
    sizes = tiling(x.shape[3], B.shape[3], x.dtype)
    decays = decay(dt, A, bias, seq_idx, steps, sizes.chunk)
    return scan(C, B, x, decays, D, initial, final, sizes, reverse=False), decays


def backward(
    given: Operands, decays: Decay, steps: Steps, dy: Tensor, d_final: Tensor | None, into: Operands, per_head: bool
) -> Operands:
    """The gradients; those of A, D and the bias only if `per_head`. One that is given in `into` is written there."""
    x, dt, B, C, A, D, bias, initial = given
    sizes = tiling(x.shape[3], B.shape[3], x.dtype)
    dB, dC, shares = _through_the_states(given, decays, dy, d_final, into, sizes)
    ddt, head_sums = decay_backward(dt, A, bias, steps, *shares, out=into.dt)
    del shares
    dA, d_bias, dD = head_sums.sum(0).unbind() if per_head else (None, None, None)
    d_initial = None if initial is None else torch.empty_like(initial)
    dx = scan(B, C, dy, decays, D, d_final, d_initial, sizes, reverse=True, out=into.x)
    return Operands(dx, ddt, dB, dC, dA, None if D is None else dD, None if bias is None else d_bias, d_initial)


def _through_the_states(
    given: Operands, decays: Decay, dy: Tensor, d_final: Tensor | None, into: Operands, sizes: Tiling
) -> tuple[Tensor, Tensor, tuple[Tensor, Tensor, Tensor, Tensor]]:
    """dB, dC, and the four kinds of share that `decay_backward` takes."""
    x, B, C = given.x, given.B, given.C
    (b, length, h, _), g = x.shape, B.shape[2]
    sizes = sizes._replace(stages=3)
    # A program goes through `share` heads: all of a group, unless there are too few tokens to keep the GPU busy.
    share = ceil_div(h // g, min(ceil_div(_PROGRAMS, b * g * ceil_div(length, sizes.tile)), 8))
    d_scores, inside = pair_gradients(x, dy, B, C, decays, share, sizes)
    states = entering_states(B, x, decays, given.initial, sizes)
    dC, incoming = group_gradient(C, B, dy, decays, states, d_scores, share, sizes, reverse=False, out=into.C)
    crossing = swap_for_gradients(states, C, dy, decays, d_final, sizes)
    dB, outgoing = group_gradient(B, C, x, decays, states, d_scores, share, sizes, reverse=True, out=into.B)
    return dB, dC, (inside, incoming, outgoing, crossing)


class FusedSSD(torch.autograd.Function):
    """Takes its options, then the `Operands`. Gives y and the final state."""

    @staticmethod
    def forward(ctx: Any, seq_idx: Tensor | None, steps: Steps, return_final: bool, *tensors: Any) -> tuple[Any, Any]:
        given = Operands(*map(as_rows, tensors[:4]), *map(dense, tensors[4:]))
        b, _, h, p = given.x.shape
        final = given.x.new_empty(b, h, p, given.B.shape[3], dtype=torch.float32) if return_final else None
        y, decays = forward(given, dense(seq_idx), steps, final)
        ctx.save_for_backward(*decays, *given)
        ctx.steps = steps
        return y, final

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor, d_final: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, wanted = ctx.saved_tensors, Operands(*ctx.needs_input_grad[3:])
        decays, given, per_head = Decay(*saved[:3]), Operands(*saved[3:]), wanted.A or wanted.D or wanted.bias
        return None, None, None, *backward(given, decays, ctx.steps, as_rows(dy), dense(d_final), Operands(), per_head)


def dense(x: Tensor | None) -> Any:
    return None if x is None else x.contiguous()
