"""What the kernels that walk over the streams share.

A tile is [tokens, columns]. The n streams of a tile are a tuple of n such tiles rather than one 3-D tensor: all then
have the same layout, and mixing them moves no data between threads. `t` and `c` are a tile's token and column
numbers, and `live` says which of its tokens exist.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from areno.ops.backend import power_of_two
from areno.ops.device import store


class Tiling(NamedTuple):
    """How a kernel splits its work."""

    tokens: int
    columns: int
    warps: int
    stages: int = 1
    programs: int = 0
    """How many to start, where that is free to choose: about as many as the card holds at once."""

    def fitted(self, width: int) -> "Tiling":
        """For rows of `width`: where those are narrow, a tile of the same size with more tokens."""
        columns = min(self.columns, max(16, power_of_two(width)))
        return Tiling(self.tokens * self.columns // columns, columns, self.warps, self.stages)


def padded(rows: int) -> int:
    """The width of a tile that holds `rows` mixes and the square sum, and can be an operand of a product."""
    return max(16, power_of_two(rows + 1))


@triton.jit
def token_numbers(tile: tl.tensor, TOKENS: tl.constexpr) -> tl.tensor:
    return tl.cast(tile, tl.int64) * TOKENS + tl.arange(0, TOKENS)


@triton.jit
def coefficients(pointer: tl.tensor, t: tl.tensor, live: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """The tokens' COUNT numbers each, as COUNT columns. One wide load costs far less than a load for each."""
    return _columns(tl.load(pointer + t[:, None] * COUNT + tl.arange(0, COUNT)[None, :], live[:, None], 0.0))


@triton.jit
def _columns(x: tl.tensor) -> tl.tuple:
    columns: tl.tuple = ()
    if x.shape[1] == 1:
        columns += (tl.reshape(x, (x.shape[0],))[:, None],)
    else:
        even, odd = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))
        evens, odds = _columns(even), _columns(odd)
        for k in tl.static_range(len(evens)):
            columns += (evens[k], odds[k])
    return columns


@triton.jit
def load_streams(
    X: tl.tensor, t: tl.tensor, c: tl.tensor, mask: tl.tensor, N: tl.constexpr, C: tl.constexpr
) -> tl.tuple:
    streams: tl.tuple = ()
    for i in tl.static_range(N):
        streams += (tl.load(X + (t[:, None] * N + i) * C + c[None, :], mask, 0.0),)
    return streams


@triton.jit
def store_streams(
    X: tl.tensor, streams: tl.tuple, t: tl.tensor, c: tl.tensor, mask: tl.tensor, C: tl.constexpr
) -> None:
    for i in tl.static_range(len(streams)):
        store(X + (t[:, None] * len(streams) + i) * C + c[None, :], streams[i], mask)


@triton.jit
def weigh(streams: tl.tuple, weights: tl.tuple) -> tl.tensor:
    """Σᵢ weights[i] · streams[i] in float32. The compiler has no say in the order, so every kernel rounds alike."""
    total = weights[0] * streams[0].to(tl.float32)
    for i in tl.static_range(1, len(streams)):
        total = tl.fma(weights[i], streams[i].to(tl.float32), total)
    return total


@triton.jit
def fold(x: tl.tensor) -> tl.tensor:
    """Sums of 8 neighbouring columns. A thread holds those, so the rest of a row's sum can wait until a loop ends."""
    return tl.sum(tl.reshape(x, (x.shape[0], x.shape[1] // 8, 8)), axis=2)
