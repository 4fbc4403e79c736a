"""Sharing a step's rows among devices and micro-batches. A row's sequences always stay together."""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from areno.data.prefixes import TILE, Forest, Sharing, common_lengths, sort_key
from areno.data.rows import Row

SLOTS_PER_TOKEN = 1.5
"""A micro-batch's tiles have room for so many times its tokens, since they are only partly filled."""


class _Bundle(NamedTuple):
    """Rows that stay together."""

    rows: list[Row]
    size: int


def balance(rows: Sequence[Row], parts: int, sharing: Sharing | None = None) -> list[list[Row]]:
    """Deals the rows into `parts` lists of nearly equal token counts. With too few rows, some lists are empty.

    Rows with a common prefix stay in one list, unless they are the work of several.
    """
    bundles = _bundles(rows, sharing)
    if sharing and parts > 1:
        share = sum(bundle.size for bundle in bundles) / parts
        bundles = [piece for bundle in bundles for piece in _cut(bundle, round(bundle.size / share), sharing)]
    return [group.rows for group in _deal(bundles, parts)]


def micro_batches(
    rows: Sequence[Row], max_tokens: int, *, packing: bool = True, sharing: Sharing | None = None
) -> list[list[Row]]:
    """Splits the rows into few groups of at most `max_tokens`, padding included. A larger row goes alone.

    Rows with a common prefix stay in one group if they fit. Otherwise each of their groups has the prefix again.
    """
    bundles = _bundles(rows, sharing)
    if sharing:
        bundles = [piece for bundle in bundles for piece in _cut_to_fit(bundle, max_tokens, sharing)]
    alone = [bundle.rows for bundle in bundles if bundle.size > max_tokens]
    rest = [bundle for bundle in bundles if bundle.size <= max_tokens]
    if packing:
        return alone + _packed(rest, max_tokens)
    return alone + _padded([row for bundle in rest for row in bundle.rows], max_tokens)


def shared_size(rows: Sequence[Row], sharing: Sharing) -> int:
    """The `max_tokens` that holds these rows. A shared token that is trained takes room for each of its rows."""
    forest, targets = Forest(rows, sharing), sum(row.target_count for row in rows)
    return max(forest.token_count, targets, int(forest.tile_count * TILE / SLOTS_PER_TOKEN))


def _bundles(rows: Sequence[Row], sharing: Sharing | None) -> list[_Bundle]:
    """With `sharing`, the rows that have a prefix in common, sorted. Without it, each row."""
    if not (sharing and rows):
        return [_Bundle([row], row.token_count) for row in rows]
    rows = sorted(rows, key=lambda row: sort_key(row.sequences[0]))
    return _split(rows, np.flatnonzero(_links(rows, sharing) == 0), sharing)


def _cut(bundle: _Bundle, parts: int, sharing: Sharing) -> list[_Bundle]:
    """Into at most `parts`, which add about equally much to the prefix that all have. Neighbours stay together."""
    if parts <= 1 or len(bundle.rows) == 1:
        return [bundle]
    links = _links(bundle.rows, sharing)
    links[0] = links[1:].min()
    added = np.maximum([Forest([row], sharing).token_count for row in bundle.rows] - links, 1)
    part_of_row = (added.cumsum() - added / 2) * parts // added.sum()
    return _split(bundle.rows, np.flatnonzero(np.diff(part_of_row, prepend=-1)), sharing)


def _cut_to_fit(bundle: _Bundle, max_tokens: int, sharing: Sharing) -> list[_Bundle]:
    parts = -(-bundle.size // max_tokens)
    while parts < len(bundle.rows):
        pieces = _cut(bundle, parts, sharing)
        if all(piece.size <= max_tokens or len(piece.rows) == 1 for piece in pieces):
            return pieces
        parts += 1 + parts // 8
    return _split(bundle.rows, np.arange(len(bundle.rows)), sharing)


def _links(rows: list[Row], sharing: Sharing) -> np.ndarray:
    return common_lengths((row.sequences[0] for row in rows), sharing)


def _split(rows: list[Row], firsts: np.ndarray, sharing: Sharing) -> list[_Bundle]:
    pieces = (rows[first:end] for first, end in zip(firsts, [*firsts[1:], len(rows)], strict=True))
    return [_Bundle(piece, shared_size(piece, sharing)) for piece in pieces]


def _deal(bundles: list[_Bundle], parts: int) -> list[_Bundle]:
    groups: list[list[Row]] = [[] for _ in range(parts)]
    loads = [(0, part) for part in range(parts)]
    for bundle in sorted(bundles, key=lambda bundle: -bundle.size):
        load, part = loads[0]
        groups[part] += bundle.rows
        heapq.heapreplace(loads, (load + bundle.size, part))
    return [_Bundle(groups[part], load) for load, part in sorted(loads, key=lambda pair: pair[1])]


def _packed(bundles: list[_Bundle], max_tokens: int) -> list[list[Row]]:
    # Even groups, rather than full ones and a remainder, keep the device busy and the peak of memory low.
    parts = -(-sum(bundle.size for bundle in bundles) // max_tokens)
    while True:
        groups = _deal(bundles, parts)
        if all(group.size <= max_tokens for group in groups):
            return [group.rows for group in groups]
        parts = min(parts + 1 + parts // 32, len(bundles))


def _padded(rows: list[Row], max_tokens: int) -> list[list[Row]]:
    groups: list[list[Row]] = []
    room = 0  # sequences that still fit in the last group, whose first row sets its width
    for row in sorted(rows, key=_longest, reverse=True):
        if len(row.sequences) > room:
            groups.append([])
            room = max_tokens // _longest(row)
        groups[-1].append(row)
        room -= len(row.sequences)
    return groups


def _longest(row: Row) -> int:
    return max(map(len, row.sequences))
