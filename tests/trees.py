"""Rows whose sequences share prefixes."""

import numpy as np

from areno.data import Row, TokenSequence
from areno.data.prefixes import Sharing

EVERYTHING = Sharing(shortest=1)


def random_rows(seed, count=6, longest=40, vocabulary=500):
    """Each sequence goes on from some place in an earlier one, or from none, and trains tokens at random.

    So there are forks on many levels, copies, and sequences that lie wholly inside another. A row has one or two.
    """
    rng, sequences = np.random.default_rng(seed), []
    for _ in range(count):
        earlier = sequences[rng.integers(len(sequences))].ids if sequences and rng.random() < 0.85 else []
        kept = earlier[: rng.choice([1, len(earlier), *rng.integers(len(earlier) + 1, size=3)])]
        added = rng.choice([0, 1, *rng.integers(longest, size=4)])
        ids = np.concatenate([kept, rng.integers(3, vocabulary, max(added, 2 - len(kept)))]).astype(np.int32)
        sequences.append(TokenSequence(ids, (rng.random(len(ids)) < 0.4) | (np.arange(len(ids)) == len(ids) - 1)))
    return [Row(tuple(sequences[:2])), *(Row((sequence,)) for sequence in sequences[2:])]


def forked_rows(*forks):
    """A row for each (earlier row, tokens kept of it, tokens added). Only the added tokens are trained."""
    sequences = []
    for number, (earlier, kept, added) in enumerate(forks):
        own = (3 + 7 * number + 11 * np.arange(added)) % 300
        ids = np.concatenate([sequences[earlier].ids[:kept] if kept else [], own]).astype(np.int32)
        sequences.append(TokenSequence(ids, np.arange(len(ids)) >= kept))
    return [Row((sequence,)) for sequence in sequences]
