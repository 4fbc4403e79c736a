"""Runs in the order of their best evaluations."""

import logging
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from areno.errors import InputError
from areno.recipe import Recipe
from areno.runs.best import Criterion
from areno.runs.folder import RunFolder
from areno.runs.held_out import digest_of_held_out

log = logging.getLogger(__name__)


class Standing(NamedTuple):
    run: Path
    value: float | None
    """None if the metric was never finite."""
    step: int
    seconds: float

    @property
    def result(self) -> Path:
        """The folder that has the weights of that step, or else the last ones."""
        return self.run / ("best" if RunFolder(self.run).record.get("best") else "final")


def shared_criterion(recipes: Sequence[Recipe]) -> Criterion:
    """Without held-out rows, it is the training steps' metric of the same name."""
    criteria = set()
    for recipe in recipes:
        metric, sign = Criterion.of(recipe)
        criteria.add(Criterion(metric if recipe.data.eval else metric.removeprefix("eval_"), sign))
    if len(criteria) > 1:
        metrics = " and ".join(sorted(criterion.metric for criterion in criteria))
        raise InputError(f"these runs are judged by {metrics}, and cannot be ranked. Give them the same train.best")
    return criteria.pop()


def rank(runs: Sequence[Path], criterion: Criterion) -> list[Standing]:
    """The best comes first."""
    if len(set(map(digest_of_held_out, runs))) > 1:
        log.warning("the runs' held-out rows or tokens differ, so their %s may not be comparable", criterion.metric)
    standings = [_standing(RunFolder(run), criterion) for run in runs]
    return sorted(standings, key=lambda own: (own.value is None, -criterion.sign * (own.value or 0)))


def _standing(folder: RunFolder, criterion: Criterion) -> Standing:
    lines, record = folder.metrics(), folder.record
    value, step = None, record["steps_done"]
    if not criterion.metric.startswith("eval_"):
        # One step's value is mostly noise, so the last tenth of them count.
        values = [line[criterion.metric] for line in lines if line.get(criterion.metric) is not None]
        value = fmean(values[-(len(values) // 10 or 1) :]) if values else None
    elif best := criterion.best(lines):
        value, step = best["value"], best["step"]
    return Standing(folder.path, value, step, record.get("seconds", 0))
