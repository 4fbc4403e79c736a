"""How the SSD kernels cut up their work.

A sequence is cut into chunks, and a chunk into tiles. Sweeps carry the state on chip from tile to tile, and it is
written to memory only at chunk borders. Unless the GPU is `large`, every kernel fits 99 KB of shared memory.
"""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from areno.ops.backend import MULTIPROCESSORS, ceil_div, has_large_shared_memory, power_of_two


class Blocks(NamedTuple):
    """The last arguments of each kernel."""

    chunk: int
    tile: int
    block_p: int
    block_n: int
    stages: int


class Tiling(NamedTuple):
    """A program that has a multiprocessor to itself must fetch further ahead, and has the memory to."""

    scan: Blocks
    lone_scan: Blocks
    borders: Blocks
    pairs: Blocks
    groups: Blocks


def tiling(x: Tensor, B: Tensor) -> Tiling:
    return _tiling(x.shape[3], B.shape[3], x.dtype, has_large_shared_memory(x))


@cache
def _tiling(p: int, n: int, dtype: torch.dtype, large: bool) -> Tiling:
    p, n = min(max(power_of_two(p), 16), 128), max(power_of_two(n), 16)
    if dtype == torch.float32:  # short chunks keep the running sums of the decay small, and so exact
        scan = Blocks(64, 32 if n <= 64 else 16, 16, n, 1)
        return Tiling(scan, scan, *[scan._replace(block_p=min(p, 32))] * 3)
    state = 64 * 128  # elements that four warps hold with registers to spare
    scan = Blocks(256, 64 if large else 32, min(p, 64, state // n), n, 2)
    borders = Blocks(256, 64, min(p, 64), min(n, 128 if large else 64), 3)
    return Tiling(
        scan=scan,
        lone_scan=scan._replace(stages=3) if large and n <= 128 else scan,
        borders=borders,
        pairs=Blocks(256, 64, p, min(n, 128), 3 if large or p <= 64 else 2),
        groups=Blocks(256, 64, p if large else min(p, state // n), n, 2 if p * n > state else 4 if large else 3),
    )


def three_to_a_multiprocessor() -> dict[str, int]:
    """The launch option that limits a program's registers so. `torch.compile` does not know it."""
    return {} if torch.compiler.is_compiling() else {"maxnreg": 168}


def segment_count(x: Tensor, scan: Blocks) -> int:
    """How many segments of every walk it takes to give each multiprocessor two programs."""
    b, _, h, p = x.shape
    return 2 * MULTIPROCESSORS // (b * h * ceil_div(p, scan.block_p))


def group_splits(B: Tensor, groups: Blocks) -> int:
    """Over how many programs to spread a group's heads, if there are too few tokens to fill the GPU otherwise."""
    b, length, g, _ = B.shape
    return min(max(MULTIPROCESSORS // (b * g * ceil_div(length, groups.tile)), 1), 8)
