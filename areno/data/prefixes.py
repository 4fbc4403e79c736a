"""Finds the prefixes that sequences share, by their ids.

In sorted order, a sequence has the most in common with the one before it. So to write down what each adds to that one
is to lay out their trees depth first, as `areno.ops.branches` describes.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from areno.data.rows import Row, TokenSequence

TILE = 64
"""Tokens. A scan hands its state to a branch at the border of a tile."""

Indices = NDArray[np.int64]


class Sharing(NamedTuple):
    """How a run shares prefixes."""

    shortest: int
    """A prefix of fewer tokens is computed for each sequence."""
    longest: int | None = None
    """The longest sequence that the model can share in, if there is one. A batch with a longer one shares nothing."""
    reach: int | None = None
    """How many tokens back the model's convolutions look. None if it has attention alone, and so needs no tiles."""


def sort_key(sequence: TokenSequence) -> bytes:
    return sequence.ids.tobytes()


def common_lengths(sequences: Iterable[TokenSequence], sharing: Sharing) -> Indices:
    """How many opening tokens each shares with the one before it."""
    lengths = [0]
    for before, after in pairwise(sequences):
        both = min(len(before), len(after))
        length = int(np.append(before.ids[:both] != after.ids[:both], True).argmax())
        lengths.append(length if length >= sharing.shortest else 0)
    return np.array(lengths)


class Forest:
    """The distinct tokens of some rows. What is not needed to count them is found on demand."""

    def __init__(self, rows: Sequence[Row], sharing: Sharing) -> None:
        self.sequences = [sequence for row in rows for sequence in row.sequences]
        self._order = sorted(range(len(self.sequences)), key=lambda index: sort_key(self.sequences[index]))
        self._sorted, self._reach = [self.sequences[index] for index in self._order], sharing.reach
        lengths = np.array(list(map(len, self._sorted)))
        self._common = common_lengths(self._sorted, sharing)
        if sharing.longest is not None and lengths.max() > sharing.longest:
            self._common[:] = 0
        self._added = lengths - self._common
        self.token_count = int(self._added.sum())

    @cached_property
    def ids(self) -> NDArray[np.int32]:
        return np.concatenate([own.ids[common:] for own, common in zip(self._sorted, self._common, strict=True)])

    @cached_property
    def paths(self) -> list[Indices]:
        """For each of `sequences`, where its tokens are."""
        paths, path = {}, np.arange(0)
        for index, common, added, end in zip(self._order, self._common, self._added, self._added.cumsum(), strict=True):
            paths[index] = path = np.concatenate([path[:common], np.arange(end - added, end)])
        return [paths[index] for index in range(len(paths))]

    @cached_property
    def positions(self) -> Indices:
        return np.arange(self.token_count) - np.repeat(self._added.cumsum() - self._added - self._common, self._added)

    @cached_property
    def parents(self) -> Indices:
        """The token before each in its sequences, or -1."""
        parents = np.full(self.token_count, -1)
        for path in self.paths:
            parents[path[1:]] = path[:-1]
        return parents

    @cached_property
    def ends(self) -> Indices:
        """One past the last token that continues each."""
        ends = np.zeros(self.token_count, np.int64)
        for index, end in zip(self._order, self._added.cumsum(), strict=True):
            ends[self.paths[index]] = end
        return ends

    @cached_property
    def runs(self) -> tuple[Indices, Indices]:
        """For each run its first token and its length."""
        firsts = np.flatnonzero(np.diff(self.ends, prepend=0))
        return firsts, np.diff(firsts, append=self.token_count)

    @property
    def tile_counts(self) -> Indices:
        """For each run."""
        return -(-self.runs[1] // TILE)

    @property
    def tile_count(self) -> int:
        return 0 if self._reach is None else int(self.tile_counts.sum())
