"""What happens in a run, as it is told: to metrics.jsonl, the progress bar and the trackers.

A step's results are read one step late, while the next is already queued, so that the device never runs dry.
"""

import json
import logging
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from areno.data import Row
from areno.errors import RunStoppedError
from areno.runs import atomic
from areno.runs.folder import RunFolder
from areno.trainer.learner import Learner
from areno.trainer.logging.progress import ProgressBar
from areno.trainer.logging.readout import Readout
from areno.trainer.logging.trackers import tracking

log = logging.getLogger(__name__)

FAULTS_IN_A_ROW = 3
"""A bad row spoils one step. This many steps with a non-finite value mean that the model is at fault."""

ROWS_NAMED = 16


class _Step(NamedTuple):
    line: dict[str, Any]
    rows: Sequence[Row]
    results: Readout


class Journal:
    """A context. Every process keeps one and sees the same results; only the first writes."""

    def __init__(self, folder: RunFolder, learner: Learner, trackers: Sequence[str], done: int, steps: int) -> None:
        self._folder, self._learner, self._trackers, self._done, self._steps = folder, learner, trackers, done, steps
        self._writes = learner.devices.is_main
        self._pending: _Step | None = None
        self._last = Readout(learner.devices.device, {})
        self._faults = 0

    def __enter__(self) -> "Journal":
        with ExitStack() as stack:
            self._bar = stack.enter_context(ProgressBar(self._done, self._steps, shown=self._writes))
            if self._writes:
                # What came after the checkpoint is about to happen again. That includes its own step's evaluation.
                kept = [line for line in self._folder.metrics() if line["step"] + ("lr" not in line) <= self._done]
                path = self._folder.path / "metrics.jsonl"
                atomic.write_text(path, "".join(json.dumps(line) + "\n" for line in kept))
                self._file = stack.enter_context(path.open("a", buffering=1))
                self._track = stack.enter_context(tracking(self._trackers, self._folder, self._done))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with self._stack:
            if kind is None:
                self._catch_up()
                if self._faults == self._steps:
                    raise RunStoppedError("no step had a finite loss and gradient, so nothing was learnt")

    def add_step(self, step: int, rows: Sequence[Row], updates: list[dict[str, Tensor]], notes: dict[str, Any]) -> None:
        """`updates` has the scalars of each of the step's optimiser updates. Their means are logged."""
        means = {name: torch.stack([update[name] for update in updates]).mean() for name in next(iter(updates), {})}
        line = {"step": step, **notes, "tokens": sum(row.token_count for row in rows)}
        queued = _Step(line, rows, Readout(self._learner.devices.device, means))
        self._catch_up()
        self._pending = queued

    def add_evaluation(self, step: int, metrics: dict[str, float]) -> None:
        self._write({"step": step, **metrics})
        log.info("step %d: %s", step, ", ".join(f"{name} {value:.4f}" for name, value in metrics.items()))
        if not math.isfinite(metrics.get("eval_loss", 0.0)):
            log.warning("step %d: the evaluation's loss is not finite", step)

    @contextmanager
    def pausing(self, activity: str) -> Iterator[None]:
        """Around what is not a step. Every step so far is on disk by then, and the pause counts towards none."""
        self._catch_up()
        if self._writes:
            os.fsync(self._file.fileno())
        with self._bar.showing(activity):
            yield
        self._last = Readout(self._learner.devices.device, {})

    def _catch_up(self) -> None:
        if self._pending is None:
            return
        (line, rows, readout), self._pending = self._pending, None
        results = readout.read()
        speed = line["tokens"] / readout.seconds_since(self._last)
        self._last = readout
        line = {"step": line["step"], "loss": None, "grad_norm": None} | results | line
        line["tokens_per_second"] = round(speed, 1)

        if not results:
            self._write(line | {"skipped": "nothing to learn from"})
        elif math.isfinite(results["loss"] + results["grad_norm"]):
            self._faults = 0
            self._write(line)
        elif math.isfinite(results["loss"]) and results.get("loss_scale", 1) > 1:
            log.info("step %d was skipped: float16 gradients overflowed, so the loss scale is lowered", line["step"])
            self._write(line | {"skipped": "float16 overflow"})
        else:
            culprit = "gradient" if math.isfinite(results["loss"]) else "loss"
            self._write(line | {"skipped": f"non-finite {culprit}"})
            self._report_fault(f"step {line['step']}: the {culprit} is not finite on {self._blame(rows)}")
        self._bar.advance(line)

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

    def _write(self, line: dict[str, Any]) -> None:
        if self._writes:
            # JSON has no NaN.
            line = {name: None if _not_finite(value) else value for name, value in line.items()}
            self._file.write(json.dumps(line) + "\n")
            self._track(line)


def _not_finite(value: object) -> bool:
    return isinstance(value, float) and not math.isfinite(value)
