"""TensorBoard and Weights & Biases, through accelerate. Neither is touched unless the recipe names it."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

from accelerate.tracking import GeneralTracker, TensorBoardTracker, WandBTracker

from areno.errors import InputError
from areno.runs.folder import RunFolder


def check_installed(names: Sequence[str]) -> None:
    for name in names:
        if find_spec(name) is None:
            raise InputError(
                f"train.trackers: {name} is not installed. Run `pip install {name}`, or take it off the list"
            )


@contextmanager
def tracking(names: Sequence[str], folder: RunFolder, done: int) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Gives a function that sends the numbers in a line of metrics.jsonl to each tracker."""
    trackers = [_start(name, folder, done) for name in dict.fromkeys(names)]

    def track(line: dict[str, Any]) -> None:
        for tracker in trackers:
            numbers = {name: value for name, value in line.items() if isinstance(value, int | float)}
            tracker.log(numbers, step=numbers.pop("step"))

    try:
        yield track
    finally:
        for tracker in trackers:
            tracker.finish()


def _start(name: str, folder: RunFolder, done: int) -> GeneralTracker:
    if name == "tensorboard":
        tracker = TensorBoardTracker("tensorboard", folder.path, purge_step=done + 1)
    else:
        record = folder.record
        options = {"id": record["id"], "resume": "allow", "name": folder.path.resolve().name, "dir": folder.path}
        tracker = WandBTracker(os.environ.get("WANDB_PROJECT", "areno"), config=record["recipe"], **options)
    tracker.start()
    return tracker
