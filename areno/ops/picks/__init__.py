"""Picking tokens out of a row, some of them several times.

The gradient of `index_select` adds the copies with atomics on a GPU. Here they are added in a fixed order, in float32.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from areno.ops.backend import use_triton
from areno.ops.checks import check


class Picks(NamedTuple):
    """M picks among T tokens. All three are int32, and -1 stands for none."""

    sources: Tensor
    """[M]: the token that each takes. Without one, it takes zeros."""
    first: Tensor
    """[T]: the first pick that takes each token."""
    following: Tensor
    """[M]: the next pick that takes the same token."""

    @classmethod
    def of(cls, sources: NDArray[np.integer], tokens: int) -> "Picks":
        order = np.argsort(sources, kind="stable")[np.count_nonzero(sources < 0) :]
        repeats = np.diff(sources[order], prepend=-1) == 0
        first, following = np.full(tokens, -1), np.full(len(sources), -1)
        first[sources[order[~repeats]]] = order[~repeats]
        following[order[:-1][repeats[1:]]] = order[repeats]
        return cls(*(torch.from_numpy(x.astype(np.int32)) for x in (sources, first, following)))


@torch.compiler.disable
def pick(x: Tensor, picks: Picks) -> Tensor:
    """From [1, T, width] to [1, M, width]."""
    check("x", x, (1, len(picks.first), "width"), device=picks.first.device)
    if use_triton(x) and x.numel() and len(picks.sources):
        from areno.ops.picks.kernels import Pick

        return Pick.apply(x, picks)
    return F.embedding(picks.sources[None] + 1, F.pad(x[0], (0, 0, 1, 0)), padding_idx=0)
