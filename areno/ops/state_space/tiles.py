"""How the SSD kernels read and write a tile of tokens, its decay, and the state that a walk starts from."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from areno.ops.device import store


class Segments(NamedTuple):
    """A walk in pieces that can run side by side, in the order of the walk."""

    chunks: int  # in each but the last
    cuts: Tensor  # [b, h, segments - 1, n, p]: the state between one and the next


def as_rows(x: Tensor) -> Tensor:
    """[b, l, ...] with evenly spaced tokens, each dense, so that `x.stride(1)` describes it. Slices need no copy."""
    step = 1
    for size, stride in zip(x.shape[:1:-1], x.stride()[:1:-1], strict=True):
        if size > 1 and stride != step:
            return x.contiguous().flatten().view(x.shape)
        step *= size
    if x.shape[0] > 1 and x.stride(0) != x.shape[1] * x.stride(1):
        return x.contiguous().flatten().view(x.shape)
    return x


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
    initial: tl.tensor, cuts: tl.tensor, sequence: tl.tensor, segment: int, segments: int,
    n: tl.tensor, p: tl.tensor, N: tl.constexpr, P: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A block of it, as [n, p]: that way round, no product with the state has to transpose a result."""
    state = tl.zeros((n.shape[0], p.shape[0]), tl.float32)
    if initial is not None:
        state = tl.trans(load_tile(initial + sequence * (P * N), p, P, N, n, N)).to(tl.float32)
    if cuts is not None:  # noqa: SIM102 (this one is decided at compile time)
        if segment > 0:
            state = load_tile(cuts + (sequence * (segments - 1) + segment - 1) * (N * P), n, N, P, p, P).to(tl.float32)
    return state


@triton.jit
def load_decay(decay: tl.tensor, documents: tl.tensor, start: int, TILE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Δ, the level and the document of each token of a tile.

    They come in loads of two words a token. Triton repeats a load with fewer words than threads for every layout that
    uses it, and the addresses of all those copies would take the registers that the state needs.
    """
    twice = tl.arange(0, 2 * TILE)
    delta, level = tl.split(tl.reshape(tl.load(decay + 2 * start + twice), (TILE, 2)))
    document = tl.zeros((TILE,), tl.int32)
    if documents is not None:
        document, _ = tl.split(tl.reshape(tl.load(documents + start + twice // 2), (TILE, 2)))
    return delta, level, document


@triton.jit
def border_decays(
    decay: tl.tensor, documents: tl.tensor, level: tl.tensor, document: tl.tensor, start: int,
    SPAN: tl.constexpr, CHUNK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """For tokens of a span: the decay since its start, the decay until its end, and that through all of it.

    The span is [start, start + SPAN), inside one chunk. A decay across a document border is 0.
    """
    inner = start % CHUNK > 0
    before = tl.load(decay + 2 * start - 1, mask=inner, other=0.0) if SPAN < CHUNK else 0.0
    last = tl.load(decay + 2 * (start + SPAN) - 1)
    since, until, through = tl.exp2(level - before), tl.exp2(last - level), tl.exp2(last - before)
    if documents is not None:
        first = tl.load(documents + start - 1, mask=inner, other=0) if SPAN < CHUNK else 0
        final = tl.load(documents + start + SPAN - 1)
        since = tl.where(document == first, since, 0.0)
        until = tl.where(document == final, until, 0.0)
        through = tl.where(first == final, through, 0.0)
    return since, until, through
