"""A packed row in which sequences share their prefixes. `areno.data.shared_batch` builds one.

Each document is a tree, laid out depth first. So all that continues a token follows it without a gap, and token j is
seen by exactly the tokens from j up to `Documents.ends[j]`. For the sequences ABCD, ABCE and ABF:

    token      A  B  C  D  E  F
    position   0  1  2  3  3  2
    ends       6  6  5  4  5  6

A *run* is a stretch without a fork, in which `ends` does not change: here AB, C, D, E and F.
"""

from typing import NamedTuple

from torch import Tensor

from areno.ops.picks import Picks


class Tiles(NamedTuple):
    """The row once more, for convolutions and scans: each run fills whole tiles, of S slots in all.

    A run ends with its last tile, so that a state is handed on at the border of a tile. Before its own tokens stand
    copies of the few that lead up to it, which a convolution reads, and before those zeros. A scan passes over both.
    """

    spread: Picks
    """From tokens to slots."""
    collected: Picks
    """From slots to tokens."""
    own: Tensor
    """bool [1, S, 1]: whether a slot has a token of its run."""
    runs: Tensor
    """int32 [1, S]: the number of each slot's run, to serve as `seq_idx`."""
    parents: Tensor
    """int32 [tiles]: the tile whose state each goes on from, or -1."""
    ends: Tensor
    """int32 [tiles]: one past the last tile that continues each."""
    bounds: Tensor
    """int32 [tiles, 2]: the first tile of each one's run, and one past the last."""
    later: Tensor
    """int32 [tiles]: how many tiles follow each in its tree."""

    @property
    def size(self) -> int:
        return self.runs.shape[1] // len(self.parents)


class Branches(NamedTuple):
    """What `Documents` adds for trees, in a batch of one row of T tokens."""

    positions: Tensor
    """int32 [1, T]: each token's place in its sequences."""
    target_counts: Tensor
    """int32 [T]: the trained tokens of the sequences that end at each token."""
    predictors: Picks
    """One for each target. A token may predict several."""
    tiles: Tiles | None
    """None for a model that mixes tokens by attention alone."""
