"""What the kernels derive from a chunk's per-token numbers: g, beta and the document borders."""

import triton
import triton.language as tl

from areno.ops.delta_rule import reference
from areno.ops.device import LOG2_E

LOWEST_G = tl.constexpr(reference.LOWEST_G)
SMALLEST_BETA = tl.constexpr(2.0**-32)
"""The gradient of beta is found by dividing by beta, so a smaller one counts as this. Float32 loses the difference."""

# The rows of the `factors` of a head. The first three are decays, and each includes its vector's norm.
READ_Q, READ_K, WRITE, NORM_Q, NORM_K, LEVEL = (tl.constexpr(row) for row in range(6))
FACTORS = tl.constexpr(6)


@triton.jit
def load_tokens(
    BETA: tl.tensor, STARTS: tl.tensor, row: tl.tensor, head: int, first: int, length: int,
    HEADS: tl.constexpr, CHUNK: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """A chunk's offsets in a tensor [b, l, h], and their mask; beta; and where in it each token's document starts.

    That place is negative if the document goes on from the state that enters the chunk.
    """
    token = first + tl.arange(0, CHUNK)
    at, inside = (row.to(tl.int64) * length + token) * HEADS + head, token < length
    beta = tl.load(BETA + at, inside, 0.0).to(tl.float32)
    begin = tl.full((CHUNK,), -1, tl.int32)
    if STARTS is not None:
        start = tl.load(STARTS + row.to(tl.int64) * length + tl.minimum(token, length - 1))
        begin = tl.where(start > 0, start - first, -1)
    return at, inside, tl.where(tl.abs(beta) < SMALLEST_BETA, SMALLEST_BETA, beta), begin


@triton.jit
def levels(g: tl.tensor, begin: tl.tensor) -> tl.tensor:
    """The running sum of g in base 2. A document's first token has no state to decay."""
    g = tl.where(begin == tl.arange(0, g.shape[0]), 0.0, tl.where(g < LOWEST_G, LOWEST_G, g))
    return tl.cumsum(g * LOG2_E, 0)


@triton.jit
def border_decays(level: tl.tensor, begin: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The decay since the chunk's start and until its end, for each token, and through the whole chunk."""
    index = tl.arange(0, level.shape[0])
    total, last = tl.sum(tl.where(index == level.shape[0] - 1, level, 0.0)), tl.max(begin)
    since = tl.where(begin < 0, tl.exp2(level), 0.0)
    until = tl.where(index >= last, tl.exp2(total - level), 0.0)
    return since, until, tl.where(last < 0, tl.exp2(total), 0.0)


@triton.jit
def decayed(readers: tl.tensor, writers: tl.tensor, begin: tl.tensor, GAP: tl.constexpr) -> tl.tensor:
    """Γ from the two levels. It is 0 unless the reader comes GAP tokens or more after the writer, in its document.

    A factor on either side is best added to its level as a logarithm: a vector along the columns takes many registers.
    """
    i, j = tl.arange(0, begin.shape[0])[:, None], tl.arange(0, begin.shape[0])[None, :]
    sees = (j >= begin[:, None]) & (j <= i - GAP)
    return tl.exp2(tl.where(sees, readers[:, None] - writers[None, :], -float("inf")))
