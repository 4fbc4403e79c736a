"""Attention in a row of trees (`areno.ops.branches`), where a query's keys do not lie side by side.

Query i sees key j if j <= i < ends[j], and their positions are less than the window apart. So that no time goes to
other branches, a small kernel first lists for each tile of queries the tiles of keys that it sees, or the reverse. The
kernels of attention then follow such a list in place of a range. They get it in TREE: (ends, positions, visits).

A tile's row of `visits` is [2, tiles of the other kind + 1]. The first half counts the listed tiles before each of
those. The second is the list, in which a tile stands as its first token, plus 1 if it needs a mask.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from areno.ops.backend import ceil_div
from areno.ops.launch import Relaunched

TILES_AT_ONCE = 16


class Trees(NamedTuple):
    """int32 [1, length]"""

    ends: Tensor
    positions: Tensor


def listed(
    trees: Trees | None, window: int, queries: int, keys: int, tiles: int, *, for_keys: bool = False
) -> tuple[Tensor, Tensor, Tensor] | None:
    """TREE for a kernel whose programs own `tiles` tiles of `queries` tokens, or of `keys` tokens."""
    if trees is None:
        return None
    length = trees.ends.shape[1]
    visits = trees.ends.new_empty(tiles, 2, ceil_div(length, queries if for_keys else keys) + 1)
    _list_tiles[(tiles,)](*trees, visits, length, window, queries, keys, for_keys, TILES_AT_ONCE)
    return trees.ends, trees.positions, visits


@Relaunched
@triton.jit(do_not_specialize=["length", "window"])
def _list_tiles(
    ENDS: tl.tensor, POSITIONS: tl.tensor, VISITS: tl.tensor, length: int, window: int,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, FOR_KEYS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """The two directions judge a pair of tiles alike, so a result that one writes is there for the other to read."""
    OTHER: tl.constexpr = QUERIES if FOR_KEYS else KEYS
    others, count = tl.cdiv(length, OTHER), 0
    VISITS += tl.program_id(0).to(tl.int64) * 2 * (others + 1)
    for first in range(0, others, BLOCK):
        other = first + tl.arange(0, BLOCK)
        own = tl.zeros((BLOCK,), tl.int32) + tl.program_id(0)
        first_query, first_key = (other if FOR_KEYS else own) * QUERIES, (own if FOR_KEYS else other) * KEYS
        query = tl.minimum(first_query[:, None] + tl.arange(0, QUERIES)[None, :], length - 1)
        key = tl.minimum(first_key[:, None] + tl.arange(0, KEYS)[None, :], length - 1)
        ends, key_place, query_place = tl.load(ENDS + key), tl.load(POSITIONS + key), tl.load(POSITIONS + query)

        some = (other < others) & (first_key <= tl.max(query, 1)) & (tl.max(ends, 1) > tl.min(query, 1))
        some &= tl.min(query_place, 1) - tl.max(key_place, 1) < window
        every = (first_key + KEYS <= first_query) & (tl.min(ends, 1) >= first_query + QUERIES)
        every &= tl.max(query_place, 1) - tl.min(key_place, 1) < window
        before = count + tl.cumsum(some.to(tl.int32), 0) - some.to(tl.int32)
        tl.store(VISITS + other, before, other < others)
        tl.store(VISITS + others + 1 + before, other * OTHER + tl.where(every, 0, 1), some)
        count += tl.sum(some.to(tl.int32))
    tl.store(VISITS + others, count)


@triton.jit
def list_of(TREE: tl.tuple, own: int, length: int, OTHER: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The list of the tile numbered `own`, and its length."""
    LIST = TREE[2] + (2 * tl.cast(own, tl.int64) + 1) * (tl.cdiv(length, OTHER) + 1)
    return LIST, tl.load(LIST - 1)


@triton.jit
def listed_before(LIST: tl.tensor, tile: int, length: int, OTHER: tl.constexpr) -> tl.tensor:
    """How many in the list come before the tile of this number, which may lie outside the row."""
    others = tl.cdiv(length, OTHER)
    return tl.load(LIST - (others + 1) + tl.minimum(tl.maximum(tile, 0), others))


@triton.jit
def visit(LIST: tl.tensor, index: int) -> tuple[tl.tensor, tl.tensor]:
    """A listed tile's first token, and whether it needs a mask."""
    entry = tl.load(LIST + index)
    return entry // 2 * 2, entry % 2 == 1


@triton.jit
def masked(
    TREE: tl.tuple, s: tl.tensor, query: tl.tensor, key: tl.tensor, length: int, window: int, QUERY_AXIS: tl.constexpr
) -> tl.tensor:
    """The scores, with -inf where a query does not see a key. One past the end of the row sees what the last does."""
    query, known = tl.minimum(query, length - 1), tl.minimum(key, length - 1)
    end, key_place = tl.load(TREE[0] + known), tl.load(TREE[1] + known)
    too_far = tl.load(TREE[1] + query) - window
    query, too_far = tl.expand_dims(query, 1 - QUERY_AXIS), tl.expand_dims(too_far, 1 - QUERY_AXIS)
    sees = (tl.expand_dims(key, QUERY_AXIS) <= query) & (query < tl.expand_dims(end, QUERY_AXIS))
    return tl.where(sees & (tl.expand_dims(key_place, QUERY_AXIS) > too_far), s, -float("inf"))
