"""`gated_delta_rule` on the kernels.

The forward pass solves every chunk, then walks each row once and writes nothing but o. It keeps two small matrices for
each chunk. The backward pass walks the row again for the updates, walks back for dv, and takes the rest chunk by chunk.
For that it writes out every state, so a large batch is taken in pieces along its length, the last piece first.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from areno.ops.attention.documents import Documents
from areno.ops.backend import MULTIPROCESSORS, as_rows, ceil_div, dense
from areno.ops.branches import Tiles
from areno.ops.delta_rule.gradients import chunk_gradients
from areno.ops.delta_rule.reference import Options
from areno.ops.delta_rule.solve import solve_chunks
from areno.ops.delta_rule.tiling import SOLVE_REGISTERS, USUAL_DOCUMENT, pieces, tiling
from areno.ops.delta_rule.tokens import FACTORS
from areno.ops.delta_rule.trees import LEAVES, TRUNKS, walk_trees
from areno.ops.delta_rule.walks import walk_rows
from areno.ops.heads import in_tiles, tile_width
from areno.ops.rehearsal import rehearsed


class Operands(NamedTuple):
    """The differentiable arguments of the rule, or their gradients. The first three may be slices of wider rows."""

    q: Any = None
    k: Any = None
    v: Any = None
    g: Any = None
    beta: Any = None
    initial: Any = None


class Chunks(NamedTuple):
    """What `solve_chunks` writes, and the state between each piece and the next."""

    a: Tensor
    p: Tensor
    factors: Tensor
    through: Tensor
    borders: Tensor


class Walk(NamedTuple):
    """One direction of `walk_rows`."""

    values: Tensor
    first: Tensor | None
    last: Tensor | None
    out: Tensor
    states: Tensor | None = None


def forward(
    ctx: Any, given: Operands, starts: Tensor | None, longest: int | None, options: Options, final: Tensor | None,
    trees: Tiles | None = None,
) -> tuple[Tensor, Chunks]:  # fmt: skip
    """o, and the chunks, for the caller to save. The options of the backward pass are left on `ctx`.

    `starts` and `longest` are as in `Documents`. With `trees`, the row has no other borders than theirs.
    """
    ctx.options, ctx.tiling, ctx.trees = options, tiling(given.v), trees
    ctx.pieces = pieces(given.v, given.k.shape[3], ctx.tiling.chunk)
    if trees:  # more than one state would cross from a piece to the next
        ctx.pieces = [range(ctx.pieces[-1].stop)]
    ctx.longest = given.v.shape[1] if starts is None else longest or USUAL_DOCUMENT
    return _solve_and_walk(ctx, given, starts, final)


def _kind(ctx: Any, given: Operands, starts: Tensor | None, *_: Any) -> tuple[Any, ...]:
    """When one of these changes, most of the kernels need a new binary."""
    return given.v.dtype, given.k.shape[2:], given.v.shape[2:], starts is None, ctx.trees is None


@rehearsed(_kind)
def _solve_and_walk(ctx: Any, given: Operands, starts: Tensor | None, final: Tensor | None) -> tuple[Tensor, Chunks]:
    q, k, v, g, beta, initial = given
    (b, length, h, dv), (key_heads, dk), chunk = v.shape, k.shape[2:], ctx.tiling.chunk
    count = ceil_div(length, chunk)
    a, p = (v.new_empty(b * h, count * chunk, 1, chunk) for _ in "ap")
    factors = v.new_empty(b * h, count * FACTORS.value, 1, chunk, dtype=torch.float32)
    chunks = Chunks(a, p, factors, factors.new_empty(b * h, count), v.new_empty(len(ctx.pieces) - 1, b, h, dk, dv))
    solve_chunks[count * h, b](
        q, k, g, beta, starts, *chunks[:4], length, count * chunk, *ctx.options, q.stride(1), k.stride(1),
        h, h // key_heads, dk, tile_width(dk), chunk, maxnreg=SOLVE_REGISTERS,
    )  # fmt: skip
    o, borders = v.new_empty(v.shape), [initial, *chunks.borders, final]
    for i, piece in enumerate(ctx.pieces):
        _walk(ctx, q, k, chunks, piece, Walk(v, borders[i], borders[i + 1], o))
    return o, chunks


@rehearsed(_kind)
def backward(
    ctx: Any, given: Operands, starts: Tensor | None, chunks: Chunks, do: Tensor, d_final: Tensor | None, into: Operands
) -> Operands:
    """The gradients. Those of q, k and v are written to `into`, whose q and k have the same strides."""
    q, k, v, g, beta, initial = given
    (b, length, h, dv), (key_heads, dk), chunk = v.shape, k.shape[2:], ctx.tiling.chunk
    dq, dk_ = (into.q, into.k) if h == key_heads else v.new_empty(2, b, length, h, dk)
    updates = dk_ if dk == dv else v.new_empty(v.shape)
    dg, d_beta, keys, values = torch.empty_like(g), torch.empty_like(beta), tile_width(dk), tile_width(dv)
    states, d_states = (v.new_empty(b * h * len(ctx.pieces[0]), dv, 1, dk) for _ in range(2))
    d_initial = None if initial is None else torch.empty_like(initial)
    borders, d_borders = [initial, *chunks.borders], [d_initial, *torch.empty_like(chunks.borders), d_final]
    read = (
        *(in_tiles(x, chunk, keys) for x in (q, k)), *(in_tiles(x, chunk, values) for x in (updates, do, into.v)),
        *(in_tiles(x, values, keys) for x in (states, d_states)), beta, starts, chunks.factors, chunks.through,
    )  # fmt: skip
    written = in_tiles(dq, chunk, keys), in_tiles(dk_, chunk, keys), dg, d_beta
    for i, piece in reversed(list(enumerate(ctx.pieces))):
        back = Walk(do, d_borders[i + 1], d_borders[i], into.v, d_states)
        _walk(ctx, q, k, chunks, piece, Walk(v, borders[i], None, updates, states), back)
        chunk_gradients[len(piece) * h, b](
            *read, *written, length, chunks.a.shape[1], piece.start, len(piece), *ctx.options,
            *(x.stride(1) for x in (q, k, updates, do, into.v, dq)), h, h // key_heads, dk, dv, keys, values, chunk,
        )  # fmt: skip
    if h != key_heads:
        torch.sum(dq.unflatten(2, (key_heads, -1)), 3, out=into.q)
        torch.sum(dk_.unflatten(2, (key_heads, -1)), 3, out=into.k)
    return into._replace(g=dg, beta=d_beta, initial=d_initial)


def _walk(ctx: Any, q: Tensor, k: Tensor, chunks: Chunks, piece: range, *walks: Walk) -> None:
    """The forward walk, and the backward one if it is given."""
    v, tiles = walks[0].values, ctx.tiling
    (b, length, h, dv), (key_heads, dk), padded = v.shape, k.shape[2:], chunks.a.shape[1]
    documents = ceil_div(len(piece) * tiles.chunk, ctx.longest)  # at least
    # With one tile for all trees, a run launches only binaries that its probe has proved.
    is_narrow = ctx.trees is None and 2 * len(walks) * b * h * documents <= MULTIPROCESSORS
    launch = tiles.narrow_walk if is_narrow else tiles.walk
    keys, values = tile_width(dk), min(tile_width(dv), launch.columns)
    rows = b * h * ceil_div(dv, values)
    tensors: list[Any] = [None] * 10
    strides = [0] * 4
    for i, (x, first, last, out, states) in enumerate(walks):
        strides[2 * i : 2 * i + 2] = x.stride(1), out.stride(1)
        x, out = in_tiles(x, tiles.chunk, values), in_tiles(out, tiles.chunk, values)
        tensors[5 * i : 5 * i + 5] = x, first, last, out, None if states is None else in_tiles(states, values, keys)
    read = (
        *(in_tiles(x, tiles.chunk, keys) for x in (q, k)), *(in_tiles(x, tiles.chunk, tiles.chunk) for x in chunks[:2]),
        in_tiles(chunks.factors, 1, tiles.chunk), chunks.through,
    )  # fmt: skip
    sizes = q.stride(1), k.stride(1), *strides, h, h // key_heads, dk, dv, keys, values, tiles.chunk, launch.stages

    def grid(directions: int, most: int) -> tuple[int, int, int]:
        return rows, max(min(MULTIPROCESSORS // (rows * directions), most), 1), directions  # a second wave would wait

    if (trees := ctx.trees) is None:
        spans = length, padded, piece.start, len(piece)
        walk_rows[grid(len(walks), len(piece) // 4)](*read, *tensors, *spans, *sizes, num_warps=launch.warps)
        return
    forks: list[Any] = [v.new_empty(len(trees.ends) * h, dk, dv, dtype=torch.float32) for _ in walks]
    tensors[6:8], tensors[1:3] = forks[1:] or [None], forks[:1]  # in place of the first and the last state
    tables, per_tile = (trees.parents, trees.ends, trees.runs, trees.jobs), trees.size // tiles.chunk
    for kind, directions in ((LEAVES, range(1, len(walks))), (TRUNKS, range(len(walks))), (LEAVES, range(1))):
        if directions:
            walk_trees[grid(len(directions), len(trees.ends))](
                *read, tables, *tensors, length, len(piece), kind, directions[0], *sizes, per_tile,
                num_warps=launch.warps,
            )  # fmt: skip


class FusedDeltaRule(torch.autograd.Function):
    """Takes its options, then the `Operands`. Gives o and the last state, which is None unless it is asked for."""

    @staticmethod
    def forward(
        ctx: Any, starts: Tensor | None, trees: Tiles | None, options: Options, return_final: bool, *tensors: Any
    ) -> Any:
        given = Operands(*map(as_rows, tensors[:3]), *map(dense, tensors[3:]))
        b, _, h, dv = given.v.shape
        final = given.v.new_empty(b, h, given.k.shape[3], dv, dtype=torch.float32) if return_final else None
        o, chunks = forward(ctx, given, starts, None, options, final, trees)
        ctx.save_for_backward(starts, *chunks, *given)
        return o, final

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, do: Tensor, d_final: Tensor | None) -> tuple[Tensor | None, ...]:
        starts, *saved = ctx.saved_tensors
        chunks, given = Chunks(*saved[:5]), Operands(*saved[5:])
        into = Operands(*(x.new_empty(x.shape) for x in given[:3]))
        return None, None, None, None, *backward(ctx, given, starts, chunks, as_rows(do), dense(d_final), into)


def fused_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor,
    initial: Tensor | None, seq_idx: Tensor | None, options: Options, return_final: bool, trees: Tiles | None = None,
) -> tuple[Tensor, Any]:  # fmt: skip
    """Float16 is widened first. The updates and their gradients shrink with beta, which its range cannot follow."""
    wide = (x.float() if x.dtype == torch.float16 else x for x in (q, k, v))
    starts = None if seq_idx is None else Documents.from_seq_idx(seq_idx).starts
    o, final = FusedDeltaRule.apply(starts, trees, options, return_final, *wide, g, beta, initial)
    return o.to(v.dtype), final
