"""metrics.jsonl"""

import json
import os

from areno.runs import atomic
from areno.runs.folder import RunFolder
from areno.trainer.logging.listener import Listener, Metrics


def history(folder: RunFolder, done: int) -> list[Metrics]:
    """The records that a resumed run keeps. The rest is about to happen again, from step `done`'s evaluation on."""
    return [record for record in folder.metrics() if record["step"] + ("lr" not in record) <= done]


class MetricsFile(Listener):
    def __init__(self, folder: RunFolder, kept: list[Metrics]) -> None:
        path = folder.path / "metrics.jsonl"
        atomic.write_text(path, "".join(json.dumps(record) + "\n" for record in kept))
        self._file = path.open("a", buffering=1)

    def hear(self, record: Metrics) -> None:
        self._file.write(json.dumps(record) + "\n")

    def turn_to(self, activity: str) -> None:
        os.fsync(self._file.fileno())  # so that no checkpoint is on disk before the records of its steps

    def close(self) -> None:
        self._file.close()
