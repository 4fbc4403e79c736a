"""How much of a run's work is in prefixes that the rows of a step have in common. It needs no weights."""

import sys
from typing import Literal, NamedTuple

import numpy as np

from areno.data import Row, balance, micro_batches
from areno.data.prefixes import TILE, Forest, Sharing
from areno.recipe import Recipe, method_of
from areno.trainer.schedule import Schedule, completed

SHORTEST_PREFIX = 64
"""Under `auto`. A chat template's opening, with its default system prompt, is usually shorter."""
LEAST_SAVING = 0.3
"""Of the work, for `auto` to share. On a GPU, a batch of trees takes 10% to 15% longer than as many plain tokens."""
MIXERS_SHARE = 1 / 3
"""Roughly, of the work of a model with scans or convolutions. That part goes by tiles, which are not full."""
ROWS_SAMPLED = 512


class Saving(NamedTuple):
    """Fractions of what the run would compute without sharing."""

    tokens: float
    work: float
    """On the device with the most, for which the others wait."""


def shortest_prefix(recipe: Recipe) -> int:
    return 1 if recipe.engine.share_prefixes is True else SHORTEST_PREFIX


def saving(recipe: Recipe, schedule: Schedule, sharing: Sharing, devices: int = 1) -> Saving:
    """Over a sample of the steps. A completion that is yet to be written counts as half as long as it may get."""
    method, limit = method_of(recipe), recipe.train.micro_batch_tokens
    sharing, costs = sharing._replace(longest=None), np.zeros((2, 2))
    for rows in schedule.sample(ROWS_SAMPLED, apart=method.splits_rows):
        if method.new_tokens:
            rows = completed(rows, method.completions, -(-method.new_tokens // 2))
        plain = [sum(row.token_count for row in share) for share in balance(rows, devices)]
        tokens, work = zip(*(_cost(share, sharing, limit) for share in balance(rows, devices, sharing)), strict=True)
        costs += [(sum(tokens), max(work)), (sum(plain), max(plain))]
    return Saving(*(1 - costs[0] / costs[1]).tolist())


def _cost(rows: list[Row], sharing: Sharing, limit: int | Literal["auto"]) -> tuple[int, float]:
    """The tokens that one device computes, and their work. The planner makes room for a trunk if it can."""
    groups = micro_batches(rows, sys.maxsize if limit == "auto" else limit, sharing=sharing)
    forests = [Forest(group, sharing) for group in groups]
    tokens, slots = sum(own.token_count for own in forests), sum(own.tile_count for own in forests) * TILE
    return tokens, tokens + MIXERS_SHARE * max(slots - tokens, 0)
