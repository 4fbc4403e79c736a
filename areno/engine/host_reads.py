"""Finds out, by trying, whether some work makes the host wait for the GPU. A CUDA graph cannot record such work."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch


@contextmanager
def host_reads() -> Iterator[list[str]]:
    """Gives a list, which on leaving holds the file and line of each wait, such as an `.item()` or a `nonzero`.

    torch reports those inside its own operators too, and those on autograd's threads.
    """
    places: list[str] = []
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield places
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    for warning in caught:
        if "called a synchronizing" in str(warning.message):
            places.append(f"{'/'.join(Path(warning.filename).parts[-2:])}:{warning.lineno}")


def runs_without_waiting(work: Callable[[], object]) -> bool:
    """For work that calls `torch.ops` directly. Their warnings never reach Python, so a wait has to be an error."""
    mode = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        work()
    except RuntimeError:
        return False
    finally:
        torch.cuda.set_sync_debug_mode(mode)
    return True
