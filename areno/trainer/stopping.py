"""Ending a run early, in good order."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

LAUNCHED = "ARENO_LAUNCHED"
"""The variable that is set in a process which areno has started."""


@contextmanager
def stop_requests() -> Iterator[list[int]]:
    """Collects SIGINT and SIGTERM in a list, for the loop to act on between steps. A second Ctrl-C is not held back."""
    received: list[int] = []

    def hold(number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        if number == signal.SIGINT and not {"RANK", LAUNCHED} & os.environ.keys():
            # Not with `print`, which the signal may have interrupted.
            os.write(2, b"\nsaving after this step; another Ctrl-C quits without that\n")
        received.append(number)

    # Only the main thread may set handlers.
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, hold) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
