"""Supervised fine-tuning: the negative log-likelihood of the trained tokens."""

from collections.abc import Sequence

from torch import Tensor

from areno.data import Row
from areno.data.batch import Batch
from areno.objectives.objective import Objective


class SFT(Objective):
    summed = True

    def loss(self, rows: Sequence[Row], batch: Batch, logprobs: Tensor) -> dict[str, Tensor]:
        return {"loss": -logprobs.sum()}
