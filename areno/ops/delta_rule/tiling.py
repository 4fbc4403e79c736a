"""How the delta rule's kernels cut up their work."""

from typing import NamedTuple

import torch
from torch import Tensor

from areno.ops.backend import has_large_shared_memory

SOLVE_REGISTERS = 168
"""For each thread of `solve_chunks`, so that three programs fit a multiprocessor. One alone would mostly wait."""


class WalkTile(NamedTuple):
    columns: int
    """Of the state, in one program."""
    warps: int
    stages: int


class Tiling(NamedTuple):
    chunk: int
    """Tokens whose updates are solved for together."""
    span: int
    """Tokens between two states that the backward pass writes to memory: a whole number of chunks."""
    walk: WalkTile
    narrow_walk: WalkTile
    """For a batch with too few heads and documents to fill the card."""


def tiling(v: Tensor) -> Tiling:
    """Unless the GPU has large shared memory, every kernel fits 99 KB."""
    if v.dtype == torch.float32:  # whose products run in registers, not on the tensor cores
        return Tiling(16, 32, WalkTile(32, 4, 1), WalkTile(32, 4, 1))
    if has_large_shared_memory(v):
        return Tiling(64, 128, WalkTile(128, 8, 3), WalkTile(64, 4, 3))
    return Tiling(64, 64, WalkTile(64, 4, 2), WalkTile(64, 4, 2))
