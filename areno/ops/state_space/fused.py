"""`ssd` on the kernels: the order in which they run. These words mean the same in every file of the package.

    chunk      A run of tokens, 256 in half precision. States are written to memory only at the borders of chunks.
    tile       The part of a chunk that a program holds on chip at a time.
    walk       One head's pass along a sequence, tile by tile, carrying the state. A reverse walk carries its gradient.
    segment    Consecutive chunks of a walk. With few heads, a walk is cut into segments that run side by side.
    level      The running sum of Δ A since the start of a token's chunk, which is the logarithm of the decay.
    share      What some pairs of tokens add to Σ dy · y. The decay's gradient is a sum of shares.

The forward pass is one walk that writes nothing but y. The backward pass rebuilds the states at the chunk borders and
gets the gradients of B, C and the decay from them. It frees them before the reverse walk that gives dx, so that its
scratch memory and dx are never held together.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from areno.ops.backend import as_rows, dense
from areno.ops.rehearsal import rehearsed
from areno.ops.state_space.arguments import Steps
from areno.ops.state_space.borders import cut, entering_states, swap_for_gradients
from areno.ops.state_space.decay import Decay, decay, decay_backward
from areno.ops.state_space.groups import group_gradient
from areno.ops.state_space.pairs import pair_gradients
from areno.ops.state_space.scan import scan
from areno.ops.state_space.tiles import Segments
from areno.ops.state_space.tiling import segment_count, tiling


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


def forward(
    ctx: Any, given: Operands, seq_idx: Tensor | None, steps: Steps, final: Tensor | None
) -> tuple[Tensor, Decay]:
    """Returns y and the decay, which the caller saves. The options of the backward pass are stored on `ctx`."""
    ctx.steps, ctx.blocks, ctx.packed = steps, tiling(given.x, given.B), seq_idx is not None
    return _sweep(ctx, given, seq_idx, final)


def _kind(ctx: Any, given: Operands, *_: Any) -> tuple[Any, ...]:
    """When one of these changes, most of the kernels need a new binary."""
    return given.x.dtype, len(given.x), given.x.shape[2:], given.B.shape[2:], ctx.packed


@rehearsed(_kind)
def _sweep(ctx: Any, given: Operands, seq_idx: Tensor | None, final: Tensor | None) -> tuple[Tensor, Decay]:
    x, dt, B, C, A, D, bias, initial = given
    blocks = ctx.blocks
    decays, count = decay(dt, A, bias, seq_idx, ctx.steps, blocks.scan.chunk), segment_count(x, blocks.scan)
    segments = cut(B, x, decays, initial, count, blocks.borders, reverse=False)
    ctx.count, ctx.segments = count, segments
    walk = blocks.lone_scan if segments.parts is None else blocks.scan
    return scan(C, B, x, decays, D, initial, final, segments, walk, reverse=False), decays


@rehearsed(_kind)
def backward(
    ctx: Any, given: Operands, decays: Decay, dy: Tensor, d_final: Tensor | None, into: Operands, per_head: bool
) -> Operands:
    """Returns the gradients, with those of A, D and the bias only if `per_head`. `into` may give buffers for them."""
    x, dt, B, C, A, D, bias, initial = given
    blocks, count = ctx.blocks, ctx.count
    d_scores, inside = pair_gradients(x, dy, B, C, decays, blocks.pairs)
    states = entering_states(B, x, decays, initial, ctx.segments, blocks.borders)
    if not torch.compiler.is_compiling():
        # Frees the forward segments' partial states before dx is allocated. A second backward pass would walk uncut.
        ctx.segments = Segments(states.shape[1])
    dC, incoming = group_gradient(C, B, dy, decays, states, d_scores, blocks.groups, reverse=False, out=into.C)
    segments = cut(C, dy, decays, d_final, count, blocks.borders, reverse=True)
    crossing, segments = swap_for_gradients(states, C, dy, decays, d_final, segments, blocks.borders)
    dB, outgoing = group_gradient(B, C, x, decays, states, d_scores, blocks.groups, reverse=True, out=into.B)
    ddt, head_sums = decay_backward(dt, A, bias, ctx.steps, inside, incoming, outgoing, crossing, out=into.dt)
    dA, d_bias, dD = head_sums.sum(0).unbind() if per_head else (None, None, None)
    del d_scores, inside, states, incoming, outgoing, crossing, head_sums

    d_initial = None if initial is None else torch.empty_like(initial)
    dx = scan(B, C, dy, decays, D, d_final, d_initial, segments, blocks.scan, reverse=True, out=into.x)
    return Operands(dx, ddt, dB, dC, dA, None if D is None else dD, None if bias is None else d_bias, d_initial)


class FusedSSD(torch.autograd.Function):
    """Takes the options and then the `Operands`, and returns what `ssd` returns."""

    @staticmethod
    def forward(ctx: Any, seq_idx: Tensor | None, steps: Steps, return_final: bool, *tensors: Any) -> Any:
        given = Operands(*map(as_rows, tensors[:4]), *map(dense, tensors[4:]))
        b, _, h, p = given.x.shape
        final = given.x.new_empty(b, h, p, given.B.shape[3], dtype=torch.float32) if return_final else None
        y, decays = forward(ctx, given, dense(seq_idx), steps, final)
        ctx.save_for_backward(*decays, *given)
        return (y, final) if return_final else y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor, d_final: Tensor | None = None) -> tuple[Tensor | None, ...]:
        saved, wanted = ctx.saved_tensors, Operands(*ctx.needs_input_grad[3:])
        decays, given, per_head = Decay(*saved[:2]), Operands(*saved[2:]), wanted.A or wanted.D or wanted.bias
        return None, None, None, *backward(ctx, given, decays, as_rows(dy), dense(d_final), Operands(), per_head)
