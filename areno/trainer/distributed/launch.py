"""`areno train --devices N`: one process per device on this machine. Imports no torch."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from areno.trainer.stopping import stop_requests

STORE = "ARENO_STORE"
"""The variable that names the file in which launched processes find each other, so that no port has to be free."""

GRACE_SECONDS = 10


def launch(count: int, arguments: Sequence[str]) -> int:
    """Runs `areno ARGUMENTS` in `count` processes, and gives the exit status of the first that fails."""
    defaults = {"OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // count))}
    if sys.platform == "linux":
        defaults |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    with tempfile.TemporaryDirectory() as folder, stop_requests() as signals:
        shared = {STORE: str(Path(folder) / "store"), "WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)}
        workers = [
            subprocess.Popen(
                [sys.executable, "-m", "areno", *arguments],
                env={**defaults, **os.environ, **shared, "RANK": str(rank), "LOCAL_RANK": str(rank)},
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

    if STORE in os.environ:
        threading.Thread(target=watch, daemon=True).start()
