"""What the kernels of attention share. Their tensors are dense [batch, length, heads, dim]."""

import triton
import triton.language as tl

from areno.ops.device import LOG2_E, tanh
from areno.ops.heads import load_head

LARGEST_TILE = tl.constexpr(128)


@triton.jit
def whole_head(
    X: tl.tensor, row: int, head: int, first: int, length: int,
    HEADS: tl.constexpr, DIM: tl.constexpr, TOKENS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[TOKENS, dim] of one head, with zeros up to a power of two."""
    COLUMNS: tl.constexpr = max(triton.next_power_of_2(DIM), 16)
    return load_head(X, (row, head, first, 0), length, HEADS * DIM, DIM, TOKENS, COLUMNS)


@triton.jit
def scores(s: tl.tensor, SCALE: tl.constexpr, SOFTCAP: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """(s, unit, slope) from the products q·k: s · unit is the score in base 2, and slope the soft cap's derivative."""
    if SOFTCAP is None:
        unit, slope = SCALE * LOG2_E, 1.0
    else:
        s = tanh(s * (SCALE / SOFTCAP))
        unit, slope = SOFTCAP * LOG2_E, 1 - s * s
    return s, unit, slope


@triton.jit
def visible_keys(
    STARTS: tl.tensor, query: tl.tensor, length: int, window: int, KEYS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Each query's first key, then four multiples of KEYS: some query sees [begin, end), and all see [clear, edge)."""
    last = tl.minimum(query, length - 1)
    first_key = tl.maximum(tl.load(STARTS + last), last - window + 1)
    begin, end = tl.min(first_key) // KEYS * KEYS, tl.cdiv(tl.max(last) + 1, KEYS) * KEYS
    return first_key, begin, tl.cdiv(tl.max(first_key), KEYS) * KEYS, tl.min(query) // KEYS * KEYS, end


@triton.jit
def padded(length: int) -> tl.tensor:
    """The row length of the per-query statistics, which hold whole tiles so that their loads need no mask."""
    return tl.cdiv(length, LARGEST_TILE) * LARGEST_TILE
