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

    tiles = None if sharing.reach is None else _tiles(forest, sharing.reach, len(ids), tile_count)
    picks = Picks.of(_padded(flat, target_count, -1), len(ids))
    branches = Branches(_int32(positions[None]), _int32(target_counts), picks, tiles)
    documents = Documents(_int32(seq_idx[None]), _int32(starts[None]), _int32(ends[None]), longest, branches)
    inputs = {"input_ids": torch.from_numpy(ids[None]), "position_ids": torch.from_numpy(positions[None])}
    return with_targets(rows, inputs, documents, flat, np.concatenate(targets), target_count, forest.token_count)


def _tiles(forest: Forest, reach: int, tokens: int, tile_count: int) -> Tiles:
    """The row's padding gets no slots. Each tile that is left over is an empty run."""
    (firsts, lengths), counts = forest.runs, forest.tile_counts
    used = int(counts.sum())
    spare, total = np.arange(used, tile_count), max(used, tile_count)
    places = np.arange(forest.token_count) + np.repeat((counts.cumsum() - counts) * TILE - firsts, lengths)
    sources = np.full(total * TILE, -1)
    sources[places] = np.arange(forest.token_count)

    # With -1 at its end, a table takes "none" to none.
    before, tile_of = np.append(forest.parents, -1), np.append(places // TILE, -1)
    openers, leads = sources[::TILE], np.empty((total, reach), np.int64)
    earlier = openers
    for place in reversed(range(reach)):
        leads[:, place] = earlier = before[earlier]
    parents = tile_of[before[openers]]
    ends = np.append(tile_of[forest.ends[openers[:used]] - 1], spare) + 1
    run_ends = np.append(counts.cumsum(), spare + 1)
    return Tiles(
        Picks.of(sources, tokens),
        Picks.of(_padded(places, tokens, -1), len(sources)),
        Picks.of(leads.flatten(), tokens),
        torch.from_numpy(sources[None, :, None] >= 0),
        *map(_int32, (parents, ends, *_jobs(run_ends, parents, ends))),
    )


def _jobs(run_ends: Indices, parents: Indices, ends: Indices) -> tuple[Indices, Indices]:
    """`Tiles.runs` and `Tiles.jobs`. The longest leaves go first, so that programs which take turns end together."""
    runs = np.stack([np.append(0, run_ends[:-1]), run_ends], 1)
    is_leaf = ends[runs[:, 0]] == run_ends
    trunks, leaves = runs[~is_leaf], runs[is_leaf]
    ordered = np.concatenate([trunks, leaves[np.argsort(leaves[:, 0] - leaves[:, 1], kind="stable")]])
    begins = np.flatnonzero(parents[trunks[:, 0]] < 0), np.arange(len(trunks), len(runs))
    jobs = [_padded(own, len(ends) + 1, end) for own, end in zip(begins, (len(trunks), len(runs)), strict=True)]
    return np.pad(ordered, ((0, len(ends) - len(runs)), (0, 0))), np.stack(jobs)


def _padded(values: Indices, size: int, filler: int) -> Indices:
    return np.pad(values, (0, max(size - len(values), 0)), constant_values=filler)


def _int32(values: Any) -> Tensor:
    return torch.from_numpy(values.astype(np.int32))
