"""Runs each row in a process of its own, since peers change transformers for good.

Most of a row's time goes to importing, loading and compiling, so several rows warm up side by side. When one is ready
to be timed, the others are suspended, and it has the GPU and the host to itself. A suspended row does not age.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import psutil

from benchmarks.cases import Figures

FLOOR_GIB = 12
"""A floor holds no model, so it needs no more than this."""


@dataclass(frozen=True, eq=False)
class Row:
    case: str
    work: str
    contender: str
    function: str
    options: dict[str, Any]
    tiny: bool

    @property
    def name(self) -> str:
        return f"{self.case}/{self.work}/{self.contender}"

    @property
    def gib(self) -> float:
        gib = 0 if self.options.get("cpu") else self.options.get("cap_gb") or self.options["gib"]
        return min(gib, FLOOR_GIB) if self.contender == "floor" else gib


class Worker:
    """A row's process. It sends "age" to learn its age, "alone" when it is ready to be timed, and last its figures."""

    def __init__(self, row: Row, cold: bool) -> None:
        self.row, self.age = row, 0.0
        self.scratch = Path(tempfile.mkdtemp(prefix="areno-benchmark-"))
        self.log = self.scratch.with_suffix(".log")
        self.pipe, theirs = Pipe()
        with theirs, self.log.open("w") as log:
            command = [sys.executable, "-u", "-m", "benchmarks.worker", str(theirs.fileno())]
            self.process = psutil.Popen(
                command, env=self._environment(cold), pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL, stdout=log, stderr=log,
            )  # fmt: skip
        self.pipe.send((row, self.scratch))

    def _environment(self, cold: bool) -> dict[str, str]:
        own = [os.environ.get(f"BENCHMARK_PATH_{part.upper()}") for part in self.row.contender.split("-")]
        path = [*own, os.environ.get("PYTHONPATH"), str(Path(__file__).parents[1])]
        caches = ["ARENO_CACHE", "UNSLOTH_COMPILE_LOCATION"]
        caches += ["TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"] if cold else []
        return {
            **os.environ,
            **{name: str(self.scratch / name.lower()) for name in caches},
            **({"CUDA_VISIBLE_DEVICES": ""} if self.row.options.get("cpu") else {}),
            **({"TRITON_INTERPRET": "1"} if self.row.tiny else {}),  # for the peers that have only kernels
            "PYTHONPATH": os.pathsep.join(filter(None, path)),
            "UNSLOTH_DISABLE_STATISTICS": "1",
        }

    def signal(self, action: str) -> None:
        """Calls psutil's `suspend`, `resume` or `kill` on the process, and on the compilers that it has started."""
        with suppress(psutil.NoSuchProcess):
            for process in [self.process, *self.process.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    getattr(process, action)()

    def message(self, limit: float) -> str | Figures | None:
        """What it has sent, if anything; or the figures of a row that has died or run out of time."""
        try:
            if self.pipe.poll():
                return self.pipe.recv()
        except (EOFError, ConnectionError):
            return {"Notes": f"failed: its process ended with status {self.process.wait()}", "_failed": True}
        return {"Notes": f"failed: over the limit of {limit:g} s", "_failed": True} if self.age > limit else None

    def end(self) -> None:
        self.signal("kill")
        self.process.wait()
        shutil.rmtree(self.scratch)


def run(rows: list[Row], gib: float, jobs: int, limit: float, cold: bool) -> Iterator[tuple[Row, Figures]]:
    """Yields each row as it ends. At most `jobs` rows are under way, and only as many as fit in `gib` together."""
    waiting, workers = deque(rows), list[Worker]()
    alone: Worker | None = None

    def has_room(row: Row) -> bool:
        return not workers or (len(workers) < jobs and row.gib + sum(worker.row.gib for worker in workers) <= gib)

    try:
        while waiting or workers:
            while waiting and not alone and has_room(waiting[0]):
                workers.append(Worker(waiting.popleft(), cold))
            active, start = [alone] if alone else list(workers), time.monotonic()
            wait([worker.pipe for worker in active], timeout=0.5)
            for worker in active:
                worker.age += time.monotonic() - start
            for worker in active:
                message = worker.message(limit)
                if message == "alone":
                    alone = worker
                    for other in set(workers) - {alone}:
                        other.signal("suspend")
                if isinstance(message, str):
                    worker.pipe.send(worker.age)
                elif message:
                    workers.remove(worker)
                    yield worker.row, _close(worker, message)
                    alone = None
                    for other in workers:
                        other.signal("resume")
                if alone:
                    break
    finally:
        for worker in workers:
            worker.end()


def _close(worker: Worker, figures: Figures) -> Figures:
    worker.end()
    if "_failed" in figures:
        return figures | {"Notes": f"{figures['Notes']} (see {worker.log})"}
    worker.log.unlink()
    return figures


def gpu() -> tuple[str, float]:
    """The first card's name and its free GiB, without the seconds that importing torch takes."""
    if not shutil.which("nvidia-smi"):
        return "", 0
    query = ["nvidia-smi", "--id=0", "--query-gpu=name,memory.free", "--format=csv,noheader,nounits"]
    done = subprocess.run(query, capture_output=True, text=True, check=False)
    name, _, mib = done.stdout.rpartition(",")
    return ("", 0) if done.returncode else (name, float(mib) / 1024)
