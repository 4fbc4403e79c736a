"""run.json"""

import sys
import time
from dataclasses import asdict
from typing import Any

import psutil
import torch

from areno.runs import claim
from areno.runs.folder import FORMAT, RunFolder
from areno.trainer.learner import Learner
from areno.trainer.logging.listener import Listener, Metrics


class RunRecord(Listener):
    """It is saved after each checkpoint and evaluation, so a run that is killed keeps its time and its best step."""

    def __init__(
        self, folder: RunFolder, learner: Learner, facts: dict[str, Any], earlier: dict[str, Any], began: float
    ) -> None:
        self.facts = facts
        self.has_started = bool(earlier)
        """Whether the run has made a step or is resumed. Until then, a run that it replaces can come back."""
        self._folder, self._learner, self._earlier, self._began = folder, learner, earlier, began

    def hear(self, record: Metrics) -> None:
        if "lr" in record:
            self.confirm()

    def turn_to(self, activity: str) -> None:
        if activity == "training":
            self.save("running")

    def confirm(self) -> None:
        if not self.has_started:
            self.has_started = True
            self._learner.devices.on_main(lambda: claim.keep(self._folder))

    def save(self, status: str) -> None:
        if self._learner.devices.is_main:
            self._folder.save_record(self.now(status))

    def now(self, status: str) -> dict[str, Any]:
        """The time and the memory cover the run's earlier starts too."""
        usage = {
            "seconds": round(self._earlier.get("seconds", 0) + time.monotonic() - self._began, 1),
            "peak_memory": max(self._earlier.get("peak_memory", 0), _peak_memory(self._learner.devices.device)),
        }
        return {"format": FORMAT, "status": status, "plan": asdict(self._learner.plan), **usage, **self.facts}


def _peak_memory(device: torch.device) -> int:
    """In bytes: of the GPU's tensors, or else of the whole process."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated()
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
