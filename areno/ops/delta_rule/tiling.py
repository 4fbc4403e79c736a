"""How the delta rule's kernels cut up their work."""

from typing import NamedTuple

import torch
from torch import Tensor

from areno.ops.backend import ceil_div, has_large_shared_memory

SOLVE_REGISTERS = 168
"""For each thread of `solve_chunks`, so that three programs fit a multiprocessor. One alone would mostly wait."""


USUAL_DOCUMENT = 2048
"""The length for which a packed row is tiled where the host knows no bound."""
SMALL_SCRATCH = 2**27
"""Bytes of states below which a row is not worth cutting into pieces."""


class WalkTile(NamedTuple):
    columns: int
    """Of the state, in one program."""
    warps: int
    stages: int


class Tiling(NamedTuple):
    chunk: int
    """Tokens whose updates are solved for together."""
    walk: WalkTile
    narrow_walk: WalkTile
    """For a batch with too few heads and documents to fill the card."""


def tiling(v: Tensor) -> Tiling:
    """Unless the GPU has large shared memory, every kernel fits 99 KB."""
    if v.dtype == torch.float32:  # whose products run in registers, not on the tensor cores
        return Tiling(16, WalkTile(32, 4, 1), WalkTile(32, 4, 1))
    if has_large_shared_memory(v):
        return Tiling(64, WalkTile(128, 8, 3), WalkTile(64, 4, 3))
    return Tiling(64, WalkTile(64, 4, 2), WalkTile(64, 4, 2))


def pieces(v: Tensor, dk: int, chunk: int) -> list[range]:
    """The chunks of a row, in runs whose states and their gradients take about as much memory as two more of `v`."""
    chunks = ceil_div(v.shape[1], chunk)
    count = min(ceil_div(dk, chunk), ceil_div(2 * v.nbytes * dk // chunk, SMALL_SCRATCH))
    size = ceil_div(chunks, max(count, 1))
    return [range(first, min(first + size, chunks)) for first in range(0, chunks, size)]
