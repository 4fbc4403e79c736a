"""metrics.jsonl"""

import json
import os

from areno.runs import atomic
from areno.runs.folder import RunFolder
from areno.trainer.logging.listener import Listener, Metrics


class MetricsFile(Listener):
    def __init__(self, folder: RunFolder, done: int) -> None:
        # What came after the checkpoint is about to happen again. That includes its own step's evaluation.
        kept = [record for record in folder.metrics() if record["step"] + ("lr" not in record) <= done]
        path = folder.path / "metrics.jsonl"
        atomic.write_text(path, "".join(json.dumps(record) + "\n" for record in kept))
        self._file = path.open("a", buffering=1)

    def hear(self, record: Metrics) -> None:
        self._file.write(json.dumps(record) + "\n")

    def turn_to(self, activity: str) -> None:
        os.fsync(self._file.fileno())  # so that no checkpoint is on disk before the records of its steps

    def close(self) -> None:
        self._file.close()
