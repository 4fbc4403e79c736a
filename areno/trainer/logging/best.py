"""Following the best evaluation: keeping its weights in best/, and ending a run that no longer improves."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from areno.errors import InputError
from areno.recipe import Recipe
from areno.runs.best import Criterion
from areno.runs.claim import foreign_in
from areno.runs.folder import RunFolder
from areno.trainer.distributed.devices import Devices
from areno.trainer.logging.listener import Listener, Metrics

log = logging.getLogger(__name__)


class Best(Listener):
    """Every process has one, because all of them take part in saving.

    An evaluation is held against best/ itself, which after a kill may be of a later step than the last checkpoint.
    """

    def __init__(
        self, recipe: Recipe, devices: Devices, facts: dict[str, Any], save: Callable[[Path, int], None]
    ) -> None:
        """It keeps `facts["best"]` up to date, and calls `save(folder, step)`."""
        self._criterion, self._devices, self._facts, self._save = Criterion.of(recipe), devices, facts, save
        self._path = recipe.output / "best"
        self._unchecked = recipe.train.best not in ("auto", True)
        kept = devices.on_main(lambda: RunFolder(self._path).record["best"] if self._path.is_dir() else None)
        facts["best"] = kept if kept and kept["metric"] == self._criterion.metric else None

    def hear(self, record: Metrics) -> None:
        if "lr" in record:
            return
        if self._unchecked:
            self._check_metric(record)
        kept, sign = self._facts["best"], self._criterion.sign
        if not (new := self._criterion.best([record])) or (kept and sign * new["value"] <= sign * kept["value"]):
            return
        if foreign := self._devices.on_main(lambda: foreign_in(self._path)):
            log.warning("step %d is the best so far, but saving it would delete %s. Move that", new["step"], foreign)
            return
        self._facts["best"] = new
        self._save(self._path, new["step"])

    def _check_metric(self, record: Metrics) -> None:
        self._unchecked = False
        if self._criterion.metric not in record:
            raise InputError(
                f"train.best: an evaluation has no {self._criterion.metric}. It has {', '.join(list(record)[1:])}; "
                "train.eval_answers adds the scores of generated answers"
            )


class Patience(Listener):
    """`history` has the records before this start, so a resumed run ends where an unbroken one does."""

    def __init__(self, recipe: Recipe, history: list[Metrics]) -> None:
        self._criterion, self._patience = Criterion.of(recipe), recipe.train.patience
        self._evaluations = [record for record in history if "lr" not in record]

    def hear(self, record: Metrics) -> bool:
        if "lr" in record:
            return False
        self._evaluations.append(record)
        best = self._criterion.best(self._evaluations)
        waited = sum(later["step"] > best["step"] for later in self._evaluations) if best else 0
        if enough := bool(self._patience and waited >= self._patience):
            log.info("the last %d evaluation(s) brought no better %s, so the run ends", waited, self._criterion.metric)
        return enough
