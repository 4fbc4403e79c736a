"""TensorBoard and Weights & Biases, through accelerate. Neither is touched unless the recipe names it."""

import os
from collections.abc import Sequence
from importlib.util import find_spec

from accelerate.tracking import GeneralTracker, TensorBoardTracker, WandBTracker

from areno.errors import InputError
from areno.runs.folder import RunFolder
from areno.trainer.logging.listener import Listener, Metrics


def check_installed(names: Sequence[str]) -> None:
    for name in names:
        if find_spec(name) is None:
            raise InputError(
                f"train.trackers: {name} is not installed. Run `pip install {name}`, or take it off the list"
            )


class Tracker(Listener):
    """Sends on the numbers in each record."""

    def __init__(self, name: str, folder: RunFolder, done: int) -> None:
        self._tracker = _start(name, folder, done)

    def hear(self, record: Metrics) -> None:
        numbers = {name: value for name, value in record.items() if isinstance(value, int | float)}
        self._tracker.log(numbers, step=numbers.pop("step"))

    def close(self) -> None:
        self._tracker.finish()


def _start(name: str, folder: RunFolder, done: int) -> GeneralTracker:
    if name == "tensorboard":
        tracker = TensorBoardTracker("tensorboard", folder.path, purge_step=done + 1)
    else:
        record = folder.record
        options = {"id": record["id"], "resume": "allow", "name": folder.path.resolve().name, "dir": folder.path}
        tracker = WandBTracker(os.environ.get("WANDB_PROJECT", "areno"), config=record["recipe"], **options)
    tracker.start()
    return tracker
