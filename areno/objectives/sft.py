"""Supervised fine-tuning: the negative log-likelihood of the trained tokens."""

from collections.abc import Sequence

from torch import Tensor

from areno.data import Row
from areno.data.batch import Batch
from areno.engine import Needs, Scores
from areno.objectives.objective import Objective


class SFT(Objective):
    needs = Needs(summed=True)

    def loss(self, rows: Sequence[Row], batch: Batch, scores: Scores) -> dict[str, Tensor]:
        return {"loss": -scores.logprobs.sum()}
