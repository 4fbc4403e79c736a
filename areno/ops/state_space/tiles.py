"""How the SSD kernels read and write a tile of tokens, its decay, and the state that a walk starts from."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from areno.ops.device import dot, narrow, store


class Segments(NamedTuple):
    """How a walk is cut, and what a segment needs to compute the state that it starts from.

    The tensors list every segment but the last, in the order of the walk. They are None if the walk is not cut.
    """

    chunks: int  # the number of chunks in a segment
    parts: Tensor | None = None  # [b, h, segments - 1, n, p]: what each segment adds to the state
    kept: Tensor | None = None  # [b, h, segments - 1]: the decay through each. Two segments can do without it


@triton.jit
def load_tile(
    pointer: tl.tensor, rows: tl.tensor, height: int, STRIDE: tl.constexpr, columns: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """[rows, columns] of a [height, WIDTH] matrix, with zeros outside it."""
    inside = (rows < height)[:, None] & (columns < WIDTH)[None, :]
    return tl.load(pointer + (rows[:, None] * STRIDE + columns[None, :]), mask=inside, other=0.0)


@triton.jit
def store_tile(
    pointer: tl.tensor,
    rows: tl.tensor,
    height: int,
    STRIDE: tl.constexpr,
    columns: tl.tensor,
    WIDTH: tl.constexpr,
    tile: tl.tensor,
) -> None:
    inside = (rows < height)[:, None] & (columns < WIDTH)[None, :]
    store(pointer + (rows[:, None] * STRIDE + columns[None, :]), tile, inside)


@triton.jit
def starting_state(
    initial: tl.tensor, parts: tl.tensor, kept: tl.tensor, sequence: tl.tensor, segment: int, segments: int,
    n: tl.tensor, p: tl.tensor, N: tl.constexpr, P: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A block of the state that a segment starts from, put together from the parts of the segments before it.

    It is [n, p], because that way round no product with the state has to transpose its result. Only the first segment
    loads `initial`: for the others, it is included in the first segment's part.
    """
    state = tl.zeros((n.shape[0], p.shape[0]), tl.float32)
    if initial is not None:
        state = tl.trans(load_tile(initial + sequence * (P * N), p, tl.where(segment == 0, P, 0), N, n, N))
        state = state.to(tl.float32)
    if parts is not None:
        for earlier in range(segment):
            place = sequence * (segments - 1) + earlier
            if kept is not None:
                state *= tl.load(kept + place)
            state += load_tile(parts + place * (N * P), n, N, P, p, P).to(tl.float32)
    return state


@triton.jit
def absorb(state: tl.tensor, keys: tl.tensor, values: tl.tensor, weights: tl.tensor) -> tl.tensor:
    """state + Σ weight · key valueᵀ over the tokens of a tile."""
    return dot(tl.trans(keys), narrow(values.to(tl.float32) * weights[:, None], keys.dtype), state)


@triton.jit
def load_twins(tokens: tl.tensor, start: int, TILE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The two values that a tensor of a `Decay` holds for each token of a tile, as two vectors.

    They come in one load on purpose. When a load has fewer elements than the program has threads, Triton repeats it for
    every layout that uses it, and the addresses of those copies would take the registers that the state needs.
    """
    return tl.split(tl.reshape(tl.load(tokens + 2 * start + tl.arange(0, 2 * TILE)), (TILE, 2)))


@triton.jit
def border_decays(
    decay: tl.tensor, documents: tl.tensor, level: tl.tensor, tile: int, start: int,
    SPAN: tl.constexpr, CHUNK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Three decays over the tokens [start, start + SPAN), which lie inside one chunk and include the tile at `tile`.

    `since` runs from the span's start to each token of the tile, `until` from each token to the span's end, and
    `through` over the whole span. A decay across a document border is 0.
    """
    place = start % CHUNK
    before = tl.load(decay + 2 * start - 1, mask=place > 0, other=0.0) if SPAN < CHUNK else 0.0
    last = tl.load(decay + 2 * (start + SPAN) - 1)
    since, until, through = tl.exp2(level - before), tl.exp2(last - level), tl.exp2(last - before)
    if documents is not None:
        begins, ends = load_twins(documents, tile, level.shape[0])
        since = tl.where(begins < place, since, 0.0)
        until = tl.where(ends >= place + SPAN, until, 0.0)
        through = tl.where(tl.load(documents + 2 * (start + SPAN - 1)) < place, through, 0.0)
    return since, until, through
