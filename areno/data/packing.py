"""Sharing a step's rows among devices and micro-batches. A row's sequences always stay together."""

import heapq
from collections.abc import Sequence

from areno.data.rows import Row


def balance(rows: Sequence[Row], parts: int) -> list[list[Row]]:
    """Deals the rows into `parts` lists of nearly equal token counts. With too few rows, some lists are empty."""
    groups: list[list[Row]] = [[] for _ in range(parts)]
    loads = [(0, part) for part in range(parts)]
    for row in sorted(rows, key=lambda row: -row.token_count):
        load, part = loads[0]
        groups[part].append(row)
        heapq.heapreplace(loads, (load + row.token_count, part))
    return groups


def micro_batches(rows: Sequence[Row], max_tokens: int, *, packing: bool = True) -> list[list[Row]]:
    """Splits the rows into few groups of at most `max_tokens`, padding included. A larger row goes alone."""
    alone = [[row] for row in rows if row.token_count > max_tokens]
    rest = [row for row in rows if row.token_count <= max_tokens]
    return alone + (_packed(rest, max_tokens) if packing else _padded(rest, max_tokens))


def _packed(rows: list[Row], max_tokens: int) -> list[list[Row]]:
    # Even groups, rather than full ones and a remainder, keep the device busy and the peak of memory low.
    parts = -(-sum(row.token_count for row in rows) // max_tokens)
    while True:
        groups = balance(rows, parts)
        if all(sum(row.token_count for row in group) <= max_tokens for group in groups):
            return groups
        parts = min(parts + 1 + parts // 32, len(rows))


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
