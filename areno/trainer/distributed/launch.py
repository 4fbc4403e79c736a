"""`areno train --devices N` and `areno sweep`: one process per device on this machine. Imports no torch."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from areno.trainer.stopping import LAUNCHED

STORE = "ARENO_STORE"
"""The variable that names the file in which launched processes find each other, so that no port has to be free."""

GRACE_SECONDS = 10


def launch(count: int, arguments: Sequence[str], signals: list[int]) -> int:
    """Runs `areno ARGUMENTS` in `count` processes, and gives the exit status of the first that fails.

    They are asked to stop once `signals`, from `stop_requests`, has one.
    """
    with tempfile.TemporaryDirectory() as folder:
        workers = [
            subprocess.Popen(
                [sys.executable, "-m", "areno", *arguments],
                env={**_environment(rank, count, Path(folder) / "store"), LAUNCHED: "1"},
                stdin=subprocess.PIPE,
            )
            for rank in range(count)
        ]
        try:
            return _wait(workers, signals)
        finally:
            for worker in workers:
                worker.kill()
                worker.communicate()


def _environment(rank: int, count: int, store: Path) -> dict[str, str]:
    if count == 1:  # it joins no group, and so can try a step again when memory runs out
        return dict(os.environ)
    defaults = {"OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // count))}
    if sys.platform == "linux":
        defaults |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    group = {STORE: str(store), "WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)}
    return {**defaults, **os.environ, **group, "RANK": str(rank), "LOCAL_RANK": str(rank)}


def _wait(workers: list[subprocess.Popen[bytes]], signals: list[int]) -> int:
    status, deadline, told = 0, float("inf"), False
    while time.monotonic() < deadline:
        statuses = [worker.poll() for worker in workers]
        if not status and any(statuses):
            # The others are about to fail in the same way, or are waiting for this one and always will.
            status, deadline = next(filter(None, statuses)), time.monotonic() + GRACE_SECONDS
        if None not in statuses:
            break
        if signals and not told:
            told = True
            for worker in workers:
                worker.send_signal(signal.SIGTERM)
        time.sleep(0.1)
    return status if status >= 0 else 1


def follow_launcher() -> None:
    """Ends a launched process as soon as its launcher is gone, even by `kill -9`: the pipe between them closes."""

    def watch() -> None:
        os.read(0, 1)
        os._exit(1)

    if LAUNCHED in os.environ:
        threading.Thread(target=watch, daemon=True).start()
