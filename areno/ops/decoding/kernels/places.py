"""How a kernel finds a row in the cache."""

import triton
import triton.language as tl

from areno.ops.decoding.cache import Place

FIELDS = tl.constexpr(len(Place._fields))


@triton.jit
def memory_of(ADDRESS: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """A pointer to a `Buffer`'s tensor."""
    return tl.multiple_of(tl.load(ADDRESS).to(tl.pointer_type(dtype)), 16)


@triton.jit
def progress(PLACES: tl.tensor, row: int) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """(slot, past, new)"""
    place = PLACES + row * FIELDS
    return tl.load(place).to(tl.int64), tl.load(place + 4), tl.load(place + 5)


@triton.jit
def spans(PLACES: tl.tensor, row: int) -> tl.tuple:
    """(prompt_start, prompt_length, own_start)"""
    place = PLACES + row * FIELDS
    return tl.load(place + 1), tl.load(place + 2), tl.load(place + 3)


@triton.jit
def tokens_at(position: tl.tensor, spans: tl.tuple) -> tl.tensor:
    """Where the cache has these positions of a row."""
    return (position + tl.where(position < spans[1], spans[0], spans[2] - spans[1])).to(tl.int64)
