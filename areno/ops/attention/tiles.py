"""What the forward and backward kernels of attention share. Tensors are dense [batch, length, heads, dim]."""

import triton
import triton.language as tl

from areno.ops.device import LOG2_E, dot, store, tanh

LARGEST_TILE = tl.constexpr(128)


@triton.jit
def load_head(
    HEAD: tl.tensor, token: tl.tensor, length: int, heads: int, DIM: tl.constexpr, MASKED: tl.constexpr
) -> tl.tensor:
    """[tokens, dim] of one head, with zeros up to a power of two."""
    column = tl.arange(0, max(triton.next_power_of_2(DIM), 16))[None, :]
    pointer = HEAD + token[:, None].to(tl.int64) * (heads * DIM) + column
    if MASKED or column.shape[1] != DIM:
        tile = tl.load(pointer, (token[:, None] < length) & (column < DIM), 0.0)
    else:
        tile = tl.load(pointer)
    return tile


@triton.jit
def store_head(HEAD: tl.tensor, token: tl.tensor, length: int, heads: int, DIM: tl.constexpr, tile: tl.tensor) -> None:
    column = tl.arange(0, tile.shape[1])[None, :]
    inside = (token[:, None] < length) & (column < DIM)
    store(HEAD + token[:, None].to(tl.int64) * (heads * DIM) + column, tile, inside)


@triton.jit
def scores(
    a: tl.tensor, b: tl.tensor, SCALE: tl.constexpr, SOFTCAP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """(s, unit, slope): s · unit is the score a·bᵀ in base 2, and slope the derivative of the soft cap."""
    s = dot(a, tl.trans(b))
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
    edge = tl.min(query) // KEYS * KEYS
    return first_key, begin, tl.minimum(tl.cdiv(tl.max(first_key), KEYS) * KEYS, edge), edge, end


@triton.jit
def walk(begin: int, clear: int, edge: int, end: int, MASKED: tl.constexpr) -> tuple[tl.tensor, ...]:
    """A loop's bounds and the gap that it jumps at `clear`: over the tiles that need a mask, or over the others."""
    if MASKED:
        start, stop, gap = begin, end - (edge - clear), edge - clear
    else:
        start, stop, gap = clear, edge, 0
    return start, stop, gap


@triton.jit
def padded(length: int) -> tl.tensor:
    """The row length of the per-query statistics, which hold whole tiles so that their loads need no mask."""
    return tl.cdiv(length, LARGEST_TILE) * LARGEST_TILE
