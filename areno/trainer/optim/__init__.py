"""The update of the weights: an optimiser of `torch.optim`, under the one guard in `guard.py`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from areno.recipe.schema import Train


class Choice(NamedTuple):
    make: Callable[[list[dict[str, Any]], Train], torch.optim.Optimizer]
    """From groups of named weights, each with its weight decay. The learning rate is set before each step."""
    state_bytes: int
    """What it keeps for each weight, for the estimate of a run's memory."""


def _adamw(groups: list[dict[str, Any]], settings: Train) -> torch.optim.Optimizer:
    first, second = settings.betas
    return torch.optim.AdamW(groups, betas=(first, second), fused=True)


OPTIMIZERS = {
    "adamw": Choice(_adamw, state_bytes=8),
    "sgd": Choice(lambda groups, settings: torch.optim.SGD(groups, fused=True), state_bytes=0),
}
"""By the value of `train.optimizer`."""
