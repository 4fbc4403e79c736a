"""How the SSD kernels cut up their work.

A sequence is cut into chunks, and a chunk into tiles. Sweeps carry the state on chip from tile to tile, and it is
written to memory only at chunk borders. Blocks that do not depend on `large` fit 99 KB of shared memory.
"""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from areno.ops.backend import ceil_div, has_large_shared_memory, power_of_two

PROGRAMS = 264
"""As many as an H100 runs at once."""


class Blocks(NamedTuple):
    """The last arguments of each kernel."""

    chunk: int
    tile: int
    block_p: int
    block_n: int
    stages: int


class Tiling(NamedTuple):
    scan: Blocks
    borders: Blocks
    pairs: Blocks
    groups: Blocks


def tiling(x: Tensor, B: Tensor) -> Tiling:
    return _tiling(x.shape[3], B.shape[3], x.dtype, has_large_shared_memory(x))


@cache
def _tiling(p: int, n: int, dtype: torch.dtype, large: bool) -> Tiling:
    p, n = min(max(power_of_two(p), 16), 128), max(power_of_two(n), 16)
    if dtype == torch.float32:  # short chunks keep the running sums of the decay small, and so exact
        blocks = Blocks(64, 32 if n <= 64 else 16, min(p, 32), n, 1)
        return Tiling(blocks._replace(block_p=16), blocks, blocks, blocks)
    state = 64 * 128  # elements that four warps hold with registers to spare
    return Tiling(
        scan=Blocks(256, 64 if large else 32, min(p, 64, state // n), n, 2),
        borders=Blocks(256, 64, min(p, 64), min(n, 128), 3),
        pairs=Blocks(256, 64, p, min(n, 128), 3 if large or p <= 64 else 2),
        groups=Blocks(256, 64, p if large else min(p, state // n), n, 3 if p * n <= state else 2),
    )


def segment_chunks(x: Tensor, scan: Blocks) -> int | None:
    """How many chunks one program of the scan walks, or None for all: there are enough heads to fill the GPU."""
    b, length, h, p = x.shape
    segments = PROGRAMS // (b * h * ceil_div(p, scan.block_p))
    return ceil_div(ceil_div(length, scan.chunk), segments) if segments > 2 else None


def heads_per_program(x: Tensor, B: Tensor, groups: Blocks) -> int:
    """All of a group, unless there are too few tokens to fill the GPU that way."""
    (b, length, h, _), g = x.shape, B.shape[2]
    splits = PROGRAMS // (b * g * ceil_div(length, groups.tile))
    return ceil_div(h // g, min(max(splits, 1), 8))
