"""A packed row in which sequences share their prefixes. `areno.data.shared_batch` builds one.

Each document is a tree, laid out depth first. So all that continues a token follows it without a gap, and token j is
seen by exactly the tokens from j up to `Documents.ends[j]`. For the sequences ABCD, ABCE and ABF:

    token      A  B  C  D  E  F
    position   0  1  2  3  3  2
    ends       6  6  5  4  5  6

A *run* is a stretch without a fork, in which `ends` does not change: here AB, C, D, E and F.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from areno.ops.picks import Picks


class Tiles(NamedTuple):
    """The row once more, for convolutions and scans: each run fills whole tiles, of S slots in all.

    So a state is handed on at the border of a tile. The slots after a run's last token hold zeros, which a scan passes
    over. A *leaf* is a run that nothing continues, and a tree's other runs are its *trunk*.
    """

    spread: Picks
    """From tokens to slots."""
    collected: Picks
    """From slots to tokens."""
    leads: Picks
    """From tokens to [tiles · reach]: the few that lead up to each tile, which a convolution reads."""
    own: Tensor
    """bool [1, S, 1]: whether a slot has a token."""
    parents: Tensor
    """int32 [tiles]: the tile whose state each goes on from, or -1."""
    ends: Tensor
    """int32 [tiles]: one past the last tile that continues each."""
    runs: Tensor
    """int32 [tiles, 2]: a run's first tile, and one past its last. The trunks' come in their order, then the leaves."""
    jobs: Tensor
    """int32 [2, tiles + 1]: where in `runs` each trunk begins, and each leaf. The end of the last fills the rest."""

    @property
    def size(self) -> int:
        return len(self.spread.sources) // len(self.parents)

    @property
    def reach(self) -> int:
        return len(self.leads.sources) // len(self.parents)

    def earlier(self, back: Tensor) -> Tensor:
        """[T, n]: for each token, those that lie `back` [n] places before it in its sequences, or -1."""
        slots = self.collected.sources[:, None]
        rows = torch.cat([self.leads.sources.view(-1, self.reach), self.spread.sources.view(-1, self.size)], 1)
        return rows[slots // self.size, self.reach + slots % self.size - back]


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
