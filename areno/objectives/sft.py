"""Supervised fine-tuning: the negative log-likelihood of the trained tokens."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from areno.data import Row
from areno.data.batch import Batch
from areno.engine import Needs, Scores
from areno.objectives.objective import Objective, Policy


class SFT(Objective):
    needs = Needs(summed=True)

    def collect(self, policy: Policy, rows: Sequence[Row], step: int) -> tuple[Sequence[Row], dict[str, Any]]:
        """The loss is a sum over tokens, so a micro-batch never has to hold more than one sequence of a row."""
        return [part for row in rows for part in row.apart()], {}

    def loss(self, rows: Sequence[Row], batch: Batch, scores: Scores) -> dict[str, Tensor]:
        return {"loss": -scores.logprobs.sum()}
