"""Compiles the kernels of an autograd pass side by side.

Triton compiles a kernel when it is first launched, so a chain of them would take the sum of their times. A rehearsal
runs the pass on meta tensors first. There a launch only hands its kernel to a pool of threads.
"""

from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar
from functools import partial, wraps
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from areno import compat

requested: ContextVar[list[Any] | None] = ContextVar("requested", default=None)
"""During a rehearsal, the binaries that its launches have asked for."""


def rehearsed(kind: Callable[..., Hashable]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Decorates `function(ctx, ...)`, which must not depend on its tensors' values or device.

    It is rehearsed once for each `kind(ctx, ...)`. A kernel that the rehearsal misses is compiled at its launch.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        seen: set[Hashable] = set()

        @wraps(function)
        def run(ctx: Any, *arguments: Any) -> Any:
            if not torch.compiler.is_compiling() and (key := kind(ctx, *arguments)) not in seen:
                seen.add(key)
                stand_ins = SimpleNamespace(**vars(ctx)), *compat.tree_map_only(Tensor, _without_data, arguments)
                with suppress(RuntimeError):  # such as no thread to be had. A kernel's own error recurs below
                    _rehearse(partial(function, *stand_ins))
            return function(ctx, *arguments)

        return run

    return decorate


def _without_data(x: Tensor) -> Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")


def _rehearse(work: Callable[[], Any]) -> None:
    """`work` too runs in the pool, out of reach of the caller's modes. Under `torch.compile` it would really launch."""
    device = torch.cuda.current_device() if torch.cuda.is_initialized() else -1
    with ThreadPoolExecutor(initializer=torch.cuda.set_device, initargs=(device,)) as pool:
        for binary in pool.submit(_compile, work, pool).result():
            pool.submit(compat.launcher, binary, (1,))


def _compile(work: Callable[[], Any], pool: ThreadPoolExecutor) -> list[Any]:
    binaries: list[Any] = []
    requested.set(binaries)
    with compat.compiling_in(pool):
        work()
    return binaries
