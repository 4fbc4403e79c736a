"""What a case's function works with: the device, a scratch folder, the row's notes, and the clock."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.cases import Figures

CONTEXT_GB = 0.7
"""An allowance for the CUDA context and the loaded kernels, which torch's allocator does not see."""
SETTLE_S = 0.3
"""For the GPU to finish what the suspended rows had queued."""

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
DTYPE = torch.bfloat16 if ON_GPU else torch.float32

notes: list[str] = []
"""Whatever a reader needs to know of this row."""
scratch: Path
tiny: bool
_pipe: Connection

Loop = Callable[[Callable[..., None]], Any]
"""Takes steps for as long as it is let, and calls its argument after each."""


def start(pipe: Connection, folder: Path, is_tiny: bool) -> None:
    global _pipe, scratch, tiny
    _pipe, scratch, tiny = pipe, folder, is_tiny
    notes.clear()
    torch.manual_seed(0)


def age() -> float:
    """The seconds for which this process has run."""
    synchronize()
    return _ask("age")


def _ask(question: str) -> float:
    _pipe.send(question)
    return _pipe.recv()


def synchronize() -> None:
    if ON_GPU:
        torch.cuda.synchronize()


def forget_memory() -> None:
    """Gives unused memory back to the other rows, and starts a new peak."""
    if ON_GPU:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def cap_memory(gb: float) -> None:
    if ON_GPU:
        torch.cuda.set_per_process_memory_fraction((gb - CONTEXT_GB) * 1e9 / torch.cuda.mem_get_info()[1])


def peak_bytes() -> int:
    return torch.cuda.max_memory_allocated() if ON_GPU else 0


def wants(package: str) -> bool:
    """Whether a package that makes the contender faster is installed. If not, the row says so."""
    if not (found := find_spec(package) is not None):
        notes.append(f"not at its best without {package}")
    return found


def draw(*shape: int, std: float = 1.0, dtype: torch.dtype = DTYPE) -> torch.Tensor:
    return std * torch.randn(shape, device=DEVICE, dtype=dtype)


def repeating(step: Callable[[], Any]) -> Loop:
    def loop(tick: Callable[..., None]) -> None:
        while True:
            step()
            tick()

    return loop


class _Done(BaseException):
    """Leaves a trainer's loop. Its type gets it past `except Exception`."""


def measure(loop: Loop, warm: int, timed: int, profiled: int) -> Figures:
    """Runs `warm` steps, takes the machine alone, times `timed` steps in a row, and then profiles `profiled` more.

    Gives the mean time of a step by the host's clock, the sum of its kernels' times, and the process's age when its
    first step ended. The machine is this row's until the process ends. With nothing `timed`, the first step is all.
    """
    figures: Figures = {}

    def script() -> Iterator[Any]:
        """It goes on after every step, so each `yield` waits for one."""
        figures["_first_step"] = age()
        if not timed:
            raise _Done
        yield from range(warm - 1)
        synchronize()
        if ON_GPU:
            torch.cuda.empty_cache()
        _ask("alone")
        time.sleep(SETTLE_S)
        yield  # takes memory from the driver again, and wakes the GPU
        synchronize()
        start = time.perf_counter()
        yield from range(timed)
        synchronize()
        figures["ms"] = digits(1e3 * (time.perf_counter() - start) / timed)
        if profiled and (ON_GPU or tiny):
            with profile(activities=[ProfilerActivity.CUDA if ON_GPU else ProfilerActivity.CPU]) as profiler:
                yield from range(profiled)
                synchronize()
            kernels = _kernels(profiler, profiled)
            figures.update({"Busy ms": digits(kernels.total()), "_kernels": kernels.most_common()})
        raise _Done

    def tick(*_: Any) -> None:
        next(steps)

    steps = script()
    try:
        loop(tick)
    except _Done:
        return figures
    raise RuntimeError("the run ended before it was timed")


def _kernels(profiler: profile, steps: int) -> Counter[str]:
    """The ms that each kernel takes in a step."""
    times: Counter[str] = Counter()
    for event in profiler.profiler.kineto_results.events():  # `key_averages` would take seconds
        # An annotation, such as the optimiser's, spans kernels that are already counted.
        if event.device_type().name == DEVICE.type.upper() and not event.is_user_annotation():
            times[event.name()] += event.duration_ns() / 1e6 / steps
    return times


def copy_ms(size: int) -> float:
    """The time that it takes to read or write this many bytes, at the speed of a large copy."""
    source, target = torch.empty(2, 2**30 if ON_GPU else 2**20, dtype=torch.uint8, device=DEVICE)
    times = []
    for _ in range(3):
        synchronize()
        start = time.perf_counter()
        for _ in range(20):
            target.copy_(source)
        synchronize()
        times.append((time.perf_counter() - start) / 20)
    return 1e3 * min(times) * size / (2 * source.nbytes)


def digits(ms: float) -> str:
    return f"{ms:.3f}" if ms < 10 else f"{ms:.1f}"
