"""The backward pass for heads wider than 128, as matrix products around a scratch copy of p and ds.

The sums dk and dv of a tile of such keys do not fit in registers together, and to find them apart would rebuild p three
times. But the wider the head, the less it costs to put p and ds in memory: four bytes serve 2,560 operations at 256. So
one kernel writes the two, in square tiles, and a second finds dq = ds k, dk = dsᵀ q and dv = pᵀ dout from them.

The scratch holds a band of tiles along the diagonal: for each tile of queries, BAND tiles of keys. A longer document
takes several rounds, each with the next band out. Between rounds the sums wait in float32. In a row of trees, only
the listed tiles of the band are written and read.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from areno.ops.attention import trees
from areno.ops.attention.tiles import padded, scores, visible_keys
from areno.ops.backend import ceil_div, has_large_shared_memory
from areno.ops.device import dot
from areno.ops.heads import in_tiles, load_head, store_head, tile_width
from areno.ops.launch import Relaunched

SCRATCH_BYTES = 2**29 + 2**26
WIDEST_BAND, NARROWEST_BAND = 2048 + 128, 512
"""In tokens. A row too long for the scratch narrows the band, but only so far that the rounds' sums stay cheap."""
SHARE = 4
"""Tiles of keys for one program of `_pair_gradients`."""


class Tiles(NamedTuple):
    tile: int
    """Queries, and keys, in a tile of the scratch."""
    part: int
    """Columns of a head in one step of `_pair_gradients`."""
    pair_stages: int
    depth: int
    """Tokens in one step of `_sum_over_pairs`."""
    query_columns: int
    key_columns: int
    sum_stages: int
    warps: int


def _tiles(q: Tensor) -> Tiles:
    if q.dtype == torch.float32:
        return Tiles(32, 32, 2, 16, 64, 64, 2, 4)
    if has_large_shared_memory(q):
        return Tiles(128, 64, 3, 64, 256, 128, 4, 8)
    return Tiles(64, 64, 3, 32, 128, 128, 4, 4)


@Relaunched
@triton.jit(do_not_specialize=["length"])
def _deltas(
    OUT: tl.tensor, DOUT: tl.tensor, DELTA: tl.tensor, length: int,
    HEADS: tl.constexpr, V_DIM: tl.constexpr, TOKENS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    first = tl.program_id(1) * TOKENS
    place = (tl.program_id(0) // HEADS, tl.program_id(0) % HEADS, first, 0)
    out = load_head(OUT, place, length, HEADS * V_DIM, V_DIM, TOKENS, COLUMNS)
    dout = load_head(DOUT, place, length, HEADS * V_DIM, V_DIM, TOKENS, COLUMNS)
    DELTA += tl.program_id(0).to(tl.int64) * padded(length) + first
    tl.store(DELTA + tl.arange(0, TOKENS), tl.sum(out.to(tl.float32) * dout.to(tl.float32), 1))


@Relaunched
@triton.jit(do_not_specialize=["length", "window", "first_head", "heads", "near", "band"])
def _pair_gradients(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, DOUT: tl.tensor, STARTS: tl.tensor, LSE: tl.tensor, DELTA: tl.tensor,
    P: tl.tensor, DS: tl.tensor, TREE: tl.tuple,
    length: int, window: int, first_head: int, heads: int, near: int, band: int,
    SCALE: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, V_DIM: tl.constexpr,
    SOFTCAP: tl.constexpr, TILE: tl.constexpr, PART: tl.constexpr, SHARE: tl.constexpr,
) -> None:  # fmt: skip
    """Writes p and ds for some tiles of keys, from `near` to `near + band` tiles before a tile of queries.

    P and DS are [batch · heads · tiles · band, TILE, 1, TILE], for `heads` query heads from `first_head` on.
    """
    sequence, tiles = tl.program_id(0) // tl.cdiv(band, SHARE), tl.num_programs(1)
    row, head, own = sequence // heads, first_head + sequence % heads, tiles - 1 - tl.program_id(1)
    group, query = head // (HEADS // KV_HEADS), own * TILE + tl.arange(0, TILE)
    first_key, begin, clear, edge, _ = visible_keys(STARTS + row.to(tl.int64) * length, query, length, window, TILE)
    statistic = (row.to(tl.int64) * HEADS + head) * padded(length) + query
    lse, delta = tl.load(LSE + statistic), tl.load(DELTA + statistic)
    nearest = tl.program_id(0) % tl.cdiv(band, SHARE) * SHARE
    if TREE is None:
        low, high = nearest, tl.minimum(tl.minimum(nearest + SHARE, band), own - begin // TILE + 1 - near)
    else:
        LIST, _count = trees.list_of(TREE, own, length, TILE)
        low = trees.listed_before(LIST, own + 1 - near - tl.minimum(nearest + SHARE, band), length, TILE)
        high = trees.listed_before(LIST, own + 1 - near - nearest, length, TILE)
    for step in range(low, high):
        slot, first = step, (own - near - step) * TILE
        if TREE is not None:
            first, is_border = trees.visit(LIST, step)
            slot = own - near - first // TILE
        s, dp = tl.zeros((TILE, TILE), tl.float32), tl.zeros((TILE, TILE), tl.float32)
        for start in range(0, max(DIM, V_DIM), PART):
            queries, keys = (row, head, own * TILE, start), (row, group, first, start)
            q = load_head(Q, queries, length, HEADS * DIM, DIM, TILE, PART)
            k = load_head(K, keys, length, KV_HEADS * DIM, DIM, TILE, PART)
            dout = load_head(DOUT, queries, length, HEADS * V_DIM, V_DIM, TILE, PART)
            v = load_head(V, keys, length, KV_HEADS * V_DIM, V_DIM, TILE, PART)
            s, dp = dot(q, tl.trans(k), s), dot(dout, tl.trans(v), dp)
        s, unit, slope = scores(s, SCALE, SOFTCAP)
        if TREE is not None:
            if is_border:
                s = trees.masked(TREE, s, query, first + tl.arange(0, TILE), length, window, 0)
        elif (first < clear) | (first >= edge):
            key = first + tl.arange(0, TILE)[None, :]
            s = tl.where((key >= first_key[:, None]) & (key <= query[:, None]), s, -float("inf"))
        p, place = tl.exp2(s * unit - lse[:, None]), ((sequence * tiles + own) * band + slot, 0, 0, 0)
        store_head(P, place, TILE, TILE, TILE, p)
        store_head(DS, place, TILE, TILE, TILE, p * (dp - delta[:, None]) * slope)


@Relaunched
@triton.jit(do_not_specialize=["length", "window", "first_head", "heads", "near", "band"])
def _sum_over_pairs(
    PAIRS: tl.tensor, X: tl.tensor, BORDERS: tl.tensor, PARTIAL: tl.tensor, OUT: tl.tensor, TREE: tl.tuple,
    length: int, window: int, first_head: int, heads: int, near: int, band: int,
    SCALE: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, FOR_KEYS: tl.constexpr,
    TILE: tl.constexpr, DEPTH: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """OUT = SCALE · PAIRS X for a tile of queries. FOR_KEYS, it is PAIRSᵀ X for a tile of keys, over their query heads.

    BORDERS has the documents' starts for queries, and their ends for keys.
    """
    GROUP: tl.constexpr = HEADS // KV_HEADS
    SUMMED: tl.constexpr = GROUP if FOR_KEYS else 1
    BLOCKS: tl.constexpr = (DIM + COLUMNS - 1) // COLUMNS
    STEPS: tl.constexpr = TILE // DEPTH
    owner, start, tiles = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS * COLUMNS, tl.num_programs(1)
    sequence = owner * SUMMED
    row, head = sequence // heads, first_head + sequence % heads
    BORDERS += row.to(tl.int64) * length
    if FOR_KEYS:
        own = tl.program_id(1)
        last = tl.minimum((own + 1) * TILE, length) - 1
        reach = tl.cdiv(tl.minimum(tl.load(BORDERS + last), last + window), TILE) - own
    else:
        own = tiles - 1 - tl.program_id(1)
        reach = own + 1 - tl.maximum(tl.load(BORDERS + own * TILE), own * TILE - window + 1) // TILE
    if TREE is not None:
        LIST, count = trees.list_of(TREE, own, length, TILE)
        reach = tl.abs(tl.load(LIST + (count - 1 if FOR_KEYS else 0)) // TILE - own) + 1
        lowest = own + near if FOR_KEYS else own + 1 - near - band
        skipped = trees.listed_before(LIST, lowest, length, TILE)
    if reach <= near:
        return

    total, waiting = tl.zeros((TILE, COLUMNS), tl.float32), (owner, 0, own * TILE, start)
    if PARTIAL is not None:  # noqa: SIM102 (one is known when compiling, the other when running)
        if near > 0:
            total = load_head(PARTIAL, waiting, length, DIM, DIM, TILE, COLUMNS)
    slots = tl.minimum(reach - near, band)
    if TREE is not None:
        slots = trees.listed_before(LIST, lowest + band, length, TILE) - skipped
    for step in range(slots * (SUMMED * STEPS)):
        slot, member, inner = step // (SUMMED * STEPS), step // STEPS % SUMMED, step % STEPS * DEPTH
        if TREE is not None:
            slot = tl.abs(tl.load(LIST + skipped + slot) // TILE - own) - near
        if FOR_KEYS:
            other = own + near + slot
            place = (((sequence + member) * tiles + other) * band + slot, 0, inner, 0)
            pairs = tl.trans(load_head(PAIRS, place, TILE, TILE, TILE, DEPTH, TILE))
            x = load_head(
                X, (row, head + member, other * TILE + inner, start), length, HEADS * DIM, DIM, DEPTH, COLUMNS
            )
        else:
            pairs = load_head(
                PAIRS, ((sequence * tiles + own) * band + slot, 0, 0, inner), TILE, TILE, TILE, TILE, DEPTH
            )
            place = (row, head // GROUP, (own - near - slot) * TILE + inner, start)
            x = load_head(X, place, length, KV_HEADS * DIM, DIM, DEPTH, COLUMNS)
        total = dot(pairs, x, total)
    if reach <= near + band:
        store_head(OUT, (row, head // SUMMED, own * TILE, start), length, HEADS // SUMMED * DIM, DIM, total * SCALE)
    elif PARTIAL is not None:
        store_head(PARTIAL, waiting, length, DIM, DIM, total)


class Rounds(NamedTuple):
    """How the pairs of tiles are shared out, so that the scratch stays within bounds."""

    heads: int
    """Query heads at a time: whole groups."""
    band: int
    reach: int
    """How many tiles of keys a tile of queries can see, and the reverse."""

    @classmethod
    def of(cls, q: Tensor, group: int, window: int, tile: int) -> "Rounds":
        batch, length, heads, _ = q.shape
        tiles = ceil_div(length, tile)
        reach = min(ceil_div(window - 1, tile) + 1, tiles)
        room = SCRATCH_BYTES // (2 * batch * group * tiles * tile * tile * q.element_size())  # in bands of one tile
        widest = max(min(room, WIDEST_BAND // tile), NARROWEST_BAND // tile)
        band = ceil_div(reach, ceil_div(reach, widest))
        return cls(min(max(room // band, 1) * group, heads), band, reach)


def wide_backward(
    q: Tensor, k: Tensor, v: Tensor, starts: Tensor, ends: Tensor, out: Tensor, lse: Tensor, dout: Tensor,
    forest: trees.Trees | None, window: int, scale: float, softcap: float | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """(dq, dk, dv, delta)"""
    (batch, length, all_heads, dim), (kv_heads, v_dim), t = q.shape, v.shape[2:], _tiles(q)
    group, tiles = all_heads // kv_heads, ceil_div(length, t.tile)
    rounds = Rounds.of(q, group, length if forest else window, t.tile)  # a branch may lie far from its trunk
    lists = {
        of_keys: trees.listed(forest, window, t.tile, t.tile, tiles, for_keys=of_keys) for of_keys in (False, True)
    }
    dq, dk, dv, delta = (torch.empty_like(x) for x in (q, k, v, lse))
    _deltas[batch * all_heads, lse.shape[2] // 16](out, dout, delta, length, all_heads, v_dim, 16, tile_width(v_dim))

    p, ds = q.new_empty(2, batch * rounds.heads * tiles * rounds.band, t.tile, 1, t.tile)
    sums: list[tuple[Any, ...]] = []
    for pairs, x, result, factor, for_keys in (
        (ds, k, dq, scale, False),
        (ds, q, dk, scale, True),
        (p, dout, dv, 1.0, True),
    ):
        summed, width = group if for_keys else 1, x.shape[3]
        columns = min(t.key_columns if for_keys else t.query_columns, tile_width(width))
        shape = (batch * rounds.heads // summed, length, width)
        partial = x.new_empty(shape, dtype=torch.float32) if rounds.band < rounds.reach else None
        if forest and partial is None:  # unread, but a short row then proves the binary that a long one takes
            partial = x.new_empty(1, dtype=torch.float32)
        pairs = in_tiles(pairs, t.depth, t.tile) if for_keys else in_tiles(pairs, t.tile, t.depth)
        operands = pairs, in_tiles(x, t.depth, columns), ends if for_keys else starts, partial, result, lists[for_keys]
        constants = factor, all_heads, kv_heads, width, for_keys, t.tile, t.depth, columns
        sums.append((summed, ceil_div(width, columns), operands, constants))
    tensors = *(in_tiles(x, t.tile, t.part) for x in (q, k, v, dout)), starts, lse, delta
    scratch = [in_tiles(x, t.tile, t.tile) for x in (p, ds)]

    sum_stages = 2 * t.sum_stages - 1 if forest else t.sum_stages  # half of them go to reading the list ahead
    for first_head in range(0, all_heads, rounds.heads):
        heads = min(rounds.heads, all_heads - first_head)
        for near in range(0, rounds.reach, rounds.band):
            numbers = length, window, first_head, heads, near, rounds.band
            _pair_gradients[batch * heads * ceil_div(rounds.band, SHARE), tiles](
                *tensors, *scratch, lists[False], *numbers, scale, all_heads, kv_heads, dim, v_dim, softcap,
                t.tile, t.part, SHARE, num_warps=t.warps, num_stages=t.pair_stages,
            )  # fmt: skip
            for summed, blocks, operands, constants in sums:
                _sum_over_pairs[batch * heads // summed * blocks, tiles](
                    *operands, *numbers, *constants, num_warps=t.warps, num_stages=sum_stages
                )
    return dq, dk, dv, delta
