"""Kahneman-Tversky optimisation (Ethayarajh et al., 2024), for answers that are each marked good or bad.

With r = log policy - log reference, summed over an answer's tokens, its loss is

    good:  good_weight sigmoid(-beta (r - z))
    bad:   bad_weight  sigmoid( beta (r - z))

z estimates the KL divergence from the reference. It is the step's mean r of answers that are put after the prompt of
the next row, but at least 0, and it has no gradient.
"""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn

from areno.data import Prepared, Row
from areno.data.batch import Batch
from areno.engine import Scores
from areno.errors import InputError
from areno.objectives.objective import Objective, Once, Policy
from areno.objectives.reference import StartingWeights, disable_dropout, sum_dtype

logger = logging.getLogger(__name__)

MOST_IMBALANCE = 2
"""Between the summed weights of the good and of the bad answers. The paper advises from 1 to 4/3."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Judged(Row):
    reference: float
    """The starting policy's log-probability of the answer."""
    baseline: float
    """z"""


class KTO(Objective):
    def check(self, data: Prepared) -> None:
        settings, bad = self.recipe.kto, sum(row.is_rejected for row in data.train)
        good = len(data.train) - bad
        self._counts = f"{good:,} good and {bad:,} bad answers"
        if not (good and bad):
            remedy = "Add some good ones" if bad else "Add some bad ones, or learn these with `method: sft`"
            raise InputError(f"method: kto needs both labels, but the training rows are {self._counts}. {remedy}.")
        balance = settings.good_weight * good / (settings.bad_weight * bad)
        if max(balance, 1 / balance) > MOST_IMBALANCE:
            key, weight = (
                ("bad", settings.bad_weight * balance) if balance > 1 else ("good", settings.good_weight / balance)
            )
            logger.warning(f"there are {self._counts}. `kto.{key}_weight: {weight:.3g}` would balance them")

    def review(self, data: Prepared) -> Iterable[str]:
        return [self._counts]

    def prepare(self, model: nn.Module) -> None:
        disable_dropout(model)

    def start(self, policy: Policy, data: Prepared, once: Once, visited: Sequence[int]) -> None:
        self._start = StartingWeights(policy.model)
        self._longest = min(self.recipe.data.max_length, int(policy.tokenizer.model_max_length))

    def collect(self, policy: Policy, rows: Sequence[Row], step: int) -> tuple[Sequence[Row], dict[str, Any]]:
        def scored(rows: Sequence[Row]) -> list[float]:
            return [float(answer.sum(dtype=torch.float64)) for (answer,) in policy.logprobs(rows)]

        # An epoch's last step may have one row, and so no other answer.
        mismatched = [self._mismatch(row, rows[at - 1]) for at, row in enumerate(rows) if len(rows) > 1]
        with self._start.restored():
            references, before = scored(rows), scored(mismatched)
        baseline = max(fmean(scored(mismatched)) - fmean(before), 0.0) if mismatched else 0.0
        judged = [
            Judged(**vars(row), reference=own, baseline=baseline) for row, own in zip(rows, references, strict=True)
        ]
        return judged, {"kl": baseline}

    def count(self, rows: Sequence[Row]) -> int:
        return len(rows)

    def loss(self, rows: Sequence[Judged], batch: Batch, scores: Scores) -> dict[str, Tensor]:
        settings, logprobs, dtype = self.recipe.kto, scores.logprobs, sum_dtype(scores.logprobs)
        known = [
            [row.reference, *((-1, settings.bad_weight) if row.is_rejected else (1, settings.good_weight))]
            for row in rows
        ]
        reference, sign, weight = torch.tensor(known, dtype=dtype).to(logprobs.device, non_blocking=True).unbind(1)
        margins = sign * settings.beta * (batch.sum_by_side(logprobs, dtype) - reference - rows[0].baseline)
        terms = {"loss": weight * (-margins).sigmoid(), "margin": margins, "accuracy": (margins.sign() + 1) / 2}
        return {name: values.sum().float() for name, values in terms.items()}

    def _mismatch(self, asking: Row, answering: Row) -> Row:
        first, second = asking.sequences[0], answering.sequences[0]
        prompt, answer = first[: int(first.trained.argmax())], second[int(second.trained.argmax()) :]
        return Row((replace(prompt + answer, side=0)[: self._longest],), asking.file, asking.line)
