"""Rows as the tensors of one forward pass, with what their sequences have in common only once."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from areno.data.batch import Batch, padding_lengths, with_targets
from areno.data.prefixes import TILE, Forest, Indices, Sharing
from areno.data.rows import Row
from areno.ops.attention.documents import Documents
from areno.ops.branches import Branches, Tiles
from areno.ops.picks import Picks


def collate_shared(
    rows: Sequence[Row], sharing: Sharing, *, length: int = 0, target_count: int = 0, tile_count: int = 0
) -> Batch:
    """As `collate`, packed. The targets are the same and in the same order, so an objective sees no difference.

    Every shape follows from the three sizes that it is padded to, if it is smaller in all.
    """
    forest = Forest(rows, sharing)
    longest = max(map(len, forest.sequences))
    padding = padding_lengths(forest.token_count, length, longest)
    ids = np.pad(forest.ids, (0, padding.sum())).astype(np.int64)
    positions = np.concatenate([forest.positions, *map(np.arange, padding)])
    ends = np.concatenate([forest.ends, np.repeat(forest.token_count + padding.cumsum(), padding)])
    seq_idx = (positions == 0).cumsum() - 1
    starts = np.flatnonzero(positions == 0)[seq_idx]

    predictors, targets, target_counts = [], [], np.zeros(len(ids))
    for sequence, path in zip(forest.sequences, forest.paths, strict=True):
        predictors.append(path[:-1][sequence.trained[1:]])
        targets.append(sequence.ids[1:][sequence.trained[1:]])
        target_counts[path[-1]] += sequence.target_count
    flat = np.concatenate(predictors)

    tiles = None if sharing.reach is None else _tiles(forest, len(ids), tile_count)
    picks = Picks.of(_padded(flat, target_count, -1), len(ids))
    branches = Branches(_int32(positions[None]), _int32(target_counts), picks, tiles)
    documents = Documents(_int32(seq_idx[None]), _int32(starts[None]), _int32(ends[None]), longest, branches)
    inputs = {"input_ids": torch.from_numpy(ids[None]), "position_ids": torch.from_numpy(positions[None])}
    return with_targets(rows, inputs, documents, flat, np.concatenate(targets), target_count, forest.token_count)


def _tiles(forest: Forest, tokens: int, tile_count: int) -> Tiles:
    """The row's padding gets no slots. The tiles that are left over form one run of zeros."""
    (firsts, lengths, leads), counts = forest.runs, forest.tile_counts
    last_slots, total = counts.cumsum() * TILE, max(int(counts.sum()), tile_count)
    places = np.arange(forest.token_count) + np.repeat(last_slots - lengths - firsts, lengths)
    sources = np.full(total * TILE, -1)
    sources[places] = np.arange(forest.token_count)
    own, earlier = sources >= 0, firsts
    for back in range(1, leads.max() + 1):
        earlier, needed = forest.parents[earlier], leads >= back
        sources[places[firsts[needed]] - back] = earlier[needed]

    # These are by run, with the one that is left over last.
    parent_tokens, tile_of = forest.parents[firsts], places // TILE
    parents = np.append(np.where(parent_tokens < 0, -1, tile_of[parent_tokens]), -1)
    ends = np.append(tile_of[forest.ends[firsts] - 1] + 1, total)
    counts = np.append(counts, total - counts.sum())
    bounds = np.stack([counts.cumsum() - counts, counts.cumsum()], 1)

    tile, run = np.arange(total), np.repeat(np.arange(len(counts)), counts)
    return Tiles(
        spread=Picks.of(sources, tokens),
        collected=Picks.of(_padded(places, tokens, -1), len(sources)),
        own=torch.from_numpy(own[None, :, None]),
        runs=_int32(run.repeat(TILE)[None]),
        parents=_int32(np.where(tile == bounds[run, 0], parents[run], tile - 1)),
        ends=_int32(ends[run]),
        bounds=_int32(bounds[run]),
        later=_int32(np.maximum.accumulate(ends[run]) - tile - 1),
    )


def _padded(values: Indices, size: int, filler: int) -> Indices:
    return np.pad(values, (0, max(size - len(values), 0)), constant_values=filler)


def _int32(values: Any) -> Tensor:
    return torch.from_numpy(values.astype(np.int32))
