"""`gated_delta_rule` on the kernels.

The forward pass solves every chunk, then walks each row once and writes nothing but o. It keeps two small matrices for
each chunk. The backward pass walks the row again for the updates, walks back for dv, and takes the rest span by span.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from areno.ops.attention.documents import Documents
from areno.ops.backend import MULTIPROCESSORS, as_rows, ceil_div, dense
from areno.ops.delta_rule.gradients import span_gradients
from areno.ops.delta_rule.reference import Options
from areno.ops.delta_rule.solve import solve_chunks
from areno.ops.delta_rule.tiling import TUNE, Tiling, tiling
from areno.ops.delta_rule.tokens import FACTORS
from areno.ops.delta_rule.walks import walk_backward, walk_forward
from areno.ops.heads import in_tiles as _in_tiles
from areno.ops.heads import tile_width
from areno.ops.rehearsal import rehearsed

TMA = {
    "factors": True,
    "ahead": None,
    "solve": False,
    "walk": True,
    "walk_store": True,
    "gradients": False,
    "gradients_store": False,
}


def in_tiles(x, a, b, key):
    return _in_tiles(x, a, b) if TMA[key] else x


class Operands(NamedTuple):
    """The differentiable arguments of the rule, or their gradients. The first three may be slices of wider rows."""

    q: Any = None
    k: Any = None
    v: Any = None
    g: Any = None
    beta: Any = None
    initial: Any = None


class Chunks(NamedTuple):
    """What `solve_chunks` writes."""

    a: Tensor
    p: Tensor
    factors: Tensor
    through: Tensor


def forward(
    ctx: Any, given: Operands, starts: Tensor | None, options: Options, final: Tensor | None
) -> tuple[Tensor, Chunks]:
    """o, and the chunks, for the caller to save. The options of the backward pass are left on `ctx`."""
    ctx.options, ctx.tiling = options, tiling(given.v)
    return _solve_and_walk(ctx, given, starts, final)


def _kind(ctx: Any, given: Operands, starts: Tensor | None, *_: Any) -> tuple[Any, ...]:
    """When one of these changes, most of the kernels need a new binary."""
    return given.v.dtype, given.k.shape[2:], given.v.shape[2:], starts is None


@rehearsed(_kind)
def _solve_and_walk(ctx: Any, given: Operands, starts: Tensor | None, final: Tensor | None) -> tuple[Tensor, Chunks]:
    q, k, v, g, beta, initial = given
    (b, length, h, _), (key_heads, dk), tiles = v.shape, k.shape[2:], ctx.tiling
    padded = ceil_div(length, tiles.span) * tiles.span
    a, p = (v.new_empty(b * h, padded, 1, tiles.chunk) for _ in "ap")
    factors = v.new_empty(b * h, padded // tiles.chunk * FACTORS.value, 1, tiles.chunk, dtype=torch.float32)
    chunks = Chunks(a, p, factors, factors.new_empty(b * h, padded // tiles.chunk))
    solve_chunks[padded // tiles.chunk * h, b](
        *(in_tiles(x, tiles.chunk, tile_width(dk), "solve") for x in (q, k)), g, beta, starts, *chunks, length, padded,
        *ctx.options, q.stride(1), k.stride(1), h, h // key_heads, dk, tile_width(dk), tiles.chunk,
        num_warps=tiles.solve.warps, **({"maxnreg": tiles.solve.stages} if tiles.solve.stages > 1 else {})
    )  # fmt: skip
    o = v.new_empty(v.shape)
    _walk(walk_forward, tiles, q, k, v, chunks, initial, final, o, None)
    return o, chunks


@rehearsed(_kind)
def backward(
    ctx: Any, given: Operands, starts: Tensor | None, chunks: Chunks, do: Tensor, d_final: Tensor | None, into: Operands
) -> Operands:
    """The gradients. Those of q, k and v are written to `into`, whose q and k have the same strides."""
    q, k, v, g, beta, initial = given
    (b, length, h, dv), (key_heads, dk), tiles = v.shape, k.shape[2:], ctx.tiling
    padded = chunks.a.shape[1]
    dq, dk_ = (into.q, into.k) if h == key_heads else v.new_empty(2, b, length, h, dk)
    updates = dk_ if dk == dv else v.new_empty(v.shape)
    states, d_states = (v.new_empty(b * h * (padded // tiles.span), dv, 1, dk) for _ in range(2))
    d_initial = None if initial is None else torch.empty_like(initial)
    _walk(walk_forward, tiles, q, k, v, chunks, initial, None, updates, states)
    _walk(walk_backward, tiles, q, k, do, chunks, d_final, d_initial, into.v, d_states)

    dg, d_beta, keys, values = torch.empty_like(g), torch.empty_like(beta), tile_width(dk), tile_width(dv)
    span_gradients[padded // tiles.span * h, b](
        *(in_tiles(x, tiles.span, keys, "gradients") for x in (q, k)), *(in_tiles(x, tiles.span, values, "gradients") for x in (updates, do, into.v)),
        *(in_tiles(x, values, keys, "gradients") for x in (states, d_states)), g, beta, starts, chunks.factors,
        *(in_tiles(x, tiles.span, keys, "gradients_store") for x in (dq, dk_)), dg, d_beta, None if TMA['ahead'] is None else (q, k, updates, do, into.v, states, d_states), length, padded,
        *ctx.options, *(x.stride(1) for x in (q, k, updates, do, into.v, dq)),
        h, h // key_heads, dk, dv, keys, values, tiles.chunk, tiles.span, TMA['ahead'], num_warps=tiles.gradients.warps,
    )  # fmt: skip
    if h != key_heads:
        torch.sum(dq.unflatten(2, (key_heads, -1)), 3, out=into.q)
        torch.sum(dk_.unflatten(2, (key_heads, -1)), 3, out=into.k)
    return into._replace(g=dg, beta=d_beta, initial=d_initial)


def _walk(
    kernel: Any, tiles: Tiling, q: Tensor, k: Tensor, v: Tensor, chunks: Chunks,
    first: Tensor | None, last: Tensor | None, out: Tensor, states: Tensor | None,
) -> None:  # fmt: skip
    """Either walk. It starts from the state `first`, and leaves its own in `last`."""
    (b, length, h, dv), (key_heads, dk), padded = v.shape, k.shape[2:], chunks.a.shape[1]
    keys, values = tile_width(dk), min(tile_width(dv), tiles.values)
    walks = b * h * ceil_div(dv, values)
    segments = max(min(2 * MULTIPROCESSORS // walks, padded // (4 * tiles.chunk)), 1)
    kernel[walks, segments](
        *(in_tiles(x, tiles.chunk, keys, "walk") for x in (q, k)), in_tiles(v, tiles.chunk, values, "walk"),
        *(in_tiles(x, tiles.chunk, tiles.chunk, "walk") for x in chunks[:2]), in_tiles(chunks.factors, 1, tiles.chunk, 'factors'), chunks.through, first, last,
        in_tiles(out, tiles.chunk, values, "walk_store"), states, length, padded,
        *(x.stride(1) for x in (q, k, v, out)), h, h // key_heads, dk, dv, keys, values, tiles.chunk, tiles.span,
        tiles.walk.stages, num_warps=tiles.walk.warps,
    )  # fmt: skip


class FusedDeltaRule(torch.autograd.Function):
    """Takes its options, then the `Operands`. Gives o and the last state, which is None unless it is asked for."""

    @staticmethod
    def forward(ctx: Any, starts: Tensor | None, options: Options, return_final: bool, *tensors: Any) -> Any:
        given, starts = Operands(*map(as_rows, tensors[:3]), *map(dense, tensors[3:])), dense(starts)
        b, _, h, dv = given.v.shape
        final = given.v.new_empty(b, h, given.k.shape[3], dv, dtype=torch.float32) if return_final else None
        o, chunks = forward(ctx, given, starts, options, final)
        ctx.save_for_backward(starts, *chunks, *given)
        return o, final

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, do: Tensor, d_final: Tensor | None) -> tuple[Tensor | None, ...]:
        starts, *saved = ctx.saved_tensors
        chunks, given = Chunks(*saved[:4]), Operands(*saved[4:])
        into = Operands(*(x.new_empty(x.shape) for x in given[:3]))
        return None, None, None, *backward(ctx, given, starts, chunks, as_rows(do), dense(d_final), into)


def fused_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor,
    initial: Tensor | None, seq_idx: Tensor | None, options: Options, return_final: bool,
) -> tuple[Tensor, Any]:  # fmt: skip
    """Float16 is widened first. The updates shrink with beta, and their gradients too, which its range cannot follow."""
    wide = (x.float() if x.dtype == torch.float16 else x for x in (q, k, v))
    starts = None if seq_idx is None else Documents.from_seq_idx(seq_idx).starts
    o, final = FusedDeltaRule.apply(starts, options, return_final, *wide, g, beta, initial)
    return o.to(v.dtype), final
