"""What can befall a training process. Each is a `prepare` for `runs.Command`, after its first arguments are bound."""

import os
import resource
import signal
import sys
import time

from tests.trainer.runs import after_step


def kill_at_file_operation(number, folder, rank):
    """SIGKILL just before the process writes, renames or removes something in `folder` for the `number`th time."""
    seen = 0

    def count(event, arguments):
        nonlocal seen
        if event == "open":
            changes = arguments[2] & (os.O_WRONLY | os.O_RDWR) and str(arguments[0]).startswith(str(folder))
        else:
            changes = event in ("os.rename", "os.remove", "os.rmdir") and seen  # these may name a relative path
        seen += bool(changes)
        if changes and seen == number:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(count)


def signal_after_step(step, number, rank, only_rank=None):
    if only_rank in (None, rank):
        after_step(step, lambda: os.kill(os.getpid(), number))


def fill_disk_after_step(step, rank):
    """From then on the system refuses to let a file grow past 8 kB, which only tensors need."""
    after_step(step, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (8000, 8000)))


def hang_after_step(step, marker, rank):
    after_step(step, lambda: (marker.touch(), time.sleep(300)))
