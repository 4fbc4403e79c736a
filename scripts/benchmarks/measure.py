"""How the benchmarks take their figures.

Several benchmark processes may start, compile and warm up side by side. Each times only inside `alone()`, where no
other is timing.
"""

import fcntl
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from triton.testing import do_bench

Work = Callable[[], Any]


@contextmanager
def alone() -> Iterator[None]:
    with (Path(tempfile.gettempdir()) / "areno-benchmark.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
        torch.cuda.synchronize()


def kernel_ms(work: Work, duration_ms: int = 50) -> float:
    """The median time between CUDA events, with the L2 cache flushed before each run."""
    return do_bench(work, warmup=duration_ms // 5, rep=duration_ms, return_mode="median")


def wall_ms(work: Work, runs: int = 10) -> float:
    """The median time on the host's clock, from an idle GPU to an idle GPU."""
    times = []
    for _ in range(runs):
        torch.cuda.synchronize()
        start = time.perf_counter()
        work()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def steady_ms(work: Work, runs: int = 10) -> float:
    """The mean time of runs that follow one another without a wait, as the steps of a training loop do."""
    return wall_ms(lambda: [work() for _ in range(runs)], 1) / runs


def profile(work: Work) -> list[tuple[str, int, float]]:
    """(kernel, launches, ms) of one run, the slowest first. Their sum is the time that the GPU is busy."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        work()
        torch.cuda.synchronize()
    times = defaultdict(list)
    for event in profiler.profiler.kineto_results.events():  # `key_averages` would take seconds
        if event.device_type() == torch.autograd.DeviceType.CUDA:
            times[event.name()].append(event.duration_ns() / 1e6)
    return sorted(((name, len(ms), sum(ms)) for name, ms in times.items()), key=lambda row: -row[2])


def busy_ms(work: Work) -> float:
    return sum(ms for _, _, ms in profile(work))


def peak_bytes(work: Work) -> int:
    """The most memory allocated during one run, with what was held before it."""
    torch.cuda.reset_peak_memory_stats()
    work()
    return torch.cuda.max_memory_allocated()


def extra_bytes(work: Work) -> int:
    """The same without what was held before."""
    held = torch.cuda.memory_allocated()
    return peak_bytes(work) - held


def copy_bandwidth() -> float:
    """Bytes read and written per millisecond by a copy of 1 GiB."""
    source = torch.randn(2**28, device="cuda")
    target = torch.empty_like(source)
    return 2 * source.nbytes / kernel_ms(lambda: target.copy_(source))
