"""What the SSD kernels share: how the work is cut up, and the device functions that read a tile and its decay.

A sequence is cut into chunks, and a chunk into tiles. Sweeps carry the state on chip from tile to tile; it is written
to memory only by the backward pass, and only at chunk borders.
"""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from areno.ops.device import store


class Tiling(NamedTuple):
    """Block sizes for one head size, state size and dtype. Every kernel fits 99 KB of shared memory under them."""

    chunk: int
    tile: int
    block_p: int
    block_n: int
    stages: int


@cache
def tiling(p: int, n: int, dtype: torch.dtype) -> Tiling:
    block_p, block_n = (max(16, triton.next_power_of_2(size)) for size in (p, n))
    if dtype == torch.float32:  # short chunks keep the running sums of the decay small, and so exact
        return Tiling(64, 32 if block_n <= 64 else 16, min(block_p, 32), block_n, 1)
    if block_n > 128:
        return Tiling(256, 32, min(block_p, 32), block_n, 2)
    return Tiling(256, 64, min(block_p, 64), block_n, 2)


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
def border_decays(
    levels: tl.tensor, documents: tl.tensor, tokens: tl.tensor, start: int, SPAN: tl.constexpr, CHUNK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The decay since the start of a span up to each of `tokens`, from each until its end, and through all of it.

    The span is [start, start + SPAN), inside one chunk. A decay across a document border is 0.
    """
    inner = start % CHUNK > 0
    level, last = tl.load(levels + tokens), tl.load(levels + start + SPAN - 1)
    before = tl.load(levels + start - 1, mask=inner, other=0.0) if SPAN < CHUNK else 0.0
    since, until, through = tl.exp2(level - before), tl.exp2(last - level), tl.exp2(last - before)
    if documents is not None:
        document, final = tl.load(documents + tokens), tl.load(documents + start + SPAN - 1)
        first = tl.load(documents + start - 1, mask=inner, other=0) if SPAN < CHUNK else 0
        since = tl.where(document == first, since, 0.0)
        until = tl.where(document == final, until, 0.0)
        through = tl.where(first == final, through, 0.0)
    return since, until, through
