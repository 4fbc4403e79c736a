"""Makes a record of each step and each evaluation, and tells it to the listeners.

A step's results are read one step late, while the next is already queued, so that the device never runs dry.
"""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from areno.data import Row
from areno.errors import RunStoppedError
from areno.trainer.learner import Learner
from areno.trainer.logging.listener import Listener, Metrics
from areno.trainer.logging.readout import Readout

log = logging.getLogger(__name__)

FAULTS_IN_A_ROW = 3
"""A bad row spoils one step. This many steps with a non-finite value mean that the model is at fault."""

ROWS_NAMED = 16


class _Step(NamedTuple):
    record: Metrics
    rows: Sequence[Row]
    results: Readout


class Journal:
    """Every process keeps one and makes the same records, but each has listeners of its own."""

    def __init__(self, learner: Learner, listeners: Sequence[Listener]) -> None:
        self.enough = False
        """Whether a listener, in any process, has ended the run."""
        self._learner, self._listeners = learner, listeners
        self._pending: _Step | None = None
        self._last = Readout(learner.devices.device, {})
        self._faults = 0

    def add_step(self, step: int, rows: Sequence[Row], updates: list[dict[str, Tensor]], notes: dict[str, Any]) -> None:
        """Queues a step for `catch_up`. `updates` has the scalars of each optimiser update, whose means are logged."""
        means = {name: torch.stack([update[name] for update in updates]).mean() for name in next(iter(updates), {})}
        tokens, saved = sum(row.token_count for row in rows), self._learner.saved_tokens if updates else 0
        record = {"step": step, **notes, "tokens": tokens, "computed_tokens": tokens - saved}
        self._pending = _Step(record, rows, Readout(self._learner.devices.device, means))

    def add_evaluation(self, step: int, metrics: dict[str, float]) -> None:
        self._tell({"step": step, **metrics})
        if not math.isfinite(metrics.get("eval_loss", 0.0)):
            log.warning("step %d: the evaluation's loss is not finite", step)

    @contextmanager
    def pausing(self, activity: str) -> Iterator[None]:
        """Around what is not a step. Every step so far is told by then, and the pause counts towards none."""
        self.catch_up()
        for listener in self._listeners:
            listener.turn_to(activity)
        yield
        for listener in self._listeners:
            listener.turn_to("training")
        self._last = Readout(self._learner.devices.device, {})

    def finish(self, done: int) -> None:
        self.catch_up()
        if 0 < done == self._faults:
            raise RunStoppedError("no step had a finite loss and gradient, so nothing was learnt")

    def catch_up(self) -> None:
        """Waits for the queued step, if there is one, and tells of it."""
        if self._pending is None:
            return
        (record, rows, readout), self._pending = self._pending, None
        step, results = record["step"], readout.read()
        speed = record["tokens"] / readout.seconds_since(self._last)
        self._last = readout
        record = {"step": step, "loss": None, "grad_norm": None} | results | record
        record["tokens_per_second"] = round(speed, 1)

        if not results:
            self._tell(record | {"skipped": "nothing to learn from"})
        elif math.isfinite(results["loss"] + results["grad_norm"]):
            self._faults = 0
            self._tell(record)
        elif math.isfinite(results["loss"]) and results.get("loss_scale", 1) > 1:
            log.info("step %d was skipped: float16 gradients overflowed, so the loss scale is lowered", step)
            self._tell(record | {"skipped": "float16 overflow"})
        else:
            culprit = "gradient" if math.isfinite(results["loss"]) else "loss"
            self._tell(record | {"skipped": f"non-finite {culprit}"})
            self._report_fault(f"step {step}: the {culprit} is not finite on {self._blame(rows)}")

    def _report_fault(self, message: str) -> None:
        self._faults += 1
        if self._faults == FAULTS_IN_A_ROW:
            raise RunStoppedError(
                f"{message}, which makes {FAULTS_IN_A_ROW} such steps in a row. None of them changed the weights. "
                "A lower train.lr or another model.dtype may help"
            )
        log.warning("%s. The step was skipped, and the weights are unchanged", message)

    def _blame(self, rows: Sequence[Row]) -> str:
        """The rows that are not finite on their own; or, if each is, all of them."""
        guilty = [row for row in rows if not torch.cat(self._learner.logprobs([row])[0]).isfinite().all()]
        places = list(dict.fromkeys(row.where for row in guilty or rows))
        more = f" and {len(places) - ROWS_NAMED} more" if len(places) > ROWS_NAMED else ""
        return ", ".join(places[:ROWS_NAMED]) + more

    def _tell(self, record: Metrics) -> None:
        record = {name: None if _not_finite(value) else value for name, value in record.items()}  # JSON has no NaN
        answers = [listener.hear(record) for listener in self._listeners]
        self.enough |= self._learner.devices.any(any(answers))


def _not_finite(value: object) -> bool:
    return isinstance(value, float) and not math.isfinite(value)
