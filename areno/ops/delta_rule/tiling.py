"""How the delta rule's kernels cut up their work, and what all of them are told of a call."""

from typing import NamedTuple

import torch
from torch import Tensor

from areno.ops.backend import has_large_shared_memory


class Launch(NamedTuple):
    warps: int
    stages: int = 1


class Tiling(NamedTuple):
    chunk: int
    """Tokens whose updates are solved for together."""
    span: int
    """Tokens between two states that the backward pass writes to memory: a whole number of chunks."""
    values: int
    """Columns of the state that one program carries along a row."""
    solve: Launch
    walk: Launch
    gradients: Launch


TUNE = {}


def tiling(v: Tensor) -> Tiling:
    """Unless the GPU has large shared memory, every kernel fits 99 KB."""
    if v.dtype == torch.float32:  # whose products run in registers, not on the tensor cores
        return Tiling(16, 32, 32, Launch(4), Launch(4), Launch(8))
    if has_large_shared_memory(v):
        return Tiling(64, 128, 64, Launch(4), Launch(4, 3), Launch(8))._replace(**TUNE)
    return Tiling(64, 64, 64, Launch(4), Launch(4, 2), Launch(8))
