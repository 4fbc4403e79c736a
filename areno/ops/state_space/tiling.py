"""The block sizes of the SSD kernels, and how many programs share the work. fused.py explains the words.

Every kernel fits the 99 KB of shared memory of a consumer card. On a GPU with `large` shared memory, such as an H100,
some take larger blocks or a deeper pipeline.
"""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from areno.ops.backend import MULTIPROCESSORS, ceil_div, has_large_shared_memory, power_of_two


class Blocks(NamedTuple):
    """One kernel's compile-time sizes, in the order in which every kernel takes them as its last arguments."""

    chunk: int  # tokens
    tile: int  # tokens
    block_p: int  # the part of the head size that a program holds at a time
    block_n: int  # the part of the state size that it holds at a time
    stages: int  # how many iterations of its main loop are in flight, as Triton's `num_stages`


class Tiling(NamedTuple):
    """The blocks of each kernel.

    `lone_scan` is for a forward walk that is not cut into segments. Its programs may each have an SM to themselves,
    with no neighbour to hide the latency of their loads, so they use the spare shared memory for a deeper pipeline.
    """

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
    if dtype == torch.float32:
        # A decay is the difference of two levels. Short chunks keep the levels small, so that few digits cancel.
        scan = Blocks(64, 32 if n <= 64 else 16, 16, n, 1)
        return Tiling(scan, scan, *[scan._replace(block_p=min(p, 32))] * 3)
    state = 64 * 128  # the largest block of a state that four warps hold without spilling registers
    scan = Blocks(256, 64 if large else 32, min(p, 64, state // n), n, 2)
    borders = Blocks(256, 64, min(p, 64), min(n, 128 if large else 64), 3)
    return Tiling(
        scan=scan,
        lone_scan=scan._replace(stages=3) if large and n <= 128 else scan,
        borders=borders,
        pairs=Blocks(256, 64, p, min(n, 128), 3 if large or p <= 64 else 2),
        groups=Blocks(256, 64, p if large else min(p, state // n), n, 2 if p * n > state else 4 if large else 3),
    )


def register_limit() -> dict[str, int]:
    """The launch option that caps registers so that three programs fit on one SM. `torch.compile` rejects it."""
    return {} if torch.compiler.is_compiling() else {"maxnreg": 168}


def segment_count(x: Tensor, scan: Blocks) -> int:
    """The number of segments to cut each walk into, so that every SM gets about two programs."""
    b, _, h, p = x.shape
    return 2 * MULTIPROCESSORS // (b * h * ceil_div(p, scan.block_p))


def group_splits(B: Tensor, groups: Blocks) -> int:
    """The number of programs that share a group's heads. It is above 1 where the tokens alone cannot fill the GPU."""
    b, length, g, _ = B.shape
    return min(max(MULTIPROCESSORS // (b * g * ceil_div(length, groups.tile)), 1), 8)
