"""What a checkpointed layer keeps in the host's memory between its first run and its second.

The copies run on a stream of their own, beside the next layer's work. Each device tensor is allocated and freed on the
stream that computes, which waits for the copy first. So a layer's memory comes back at a fixed point, however far the
host has run ahead.
"""

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
from torch import Tensor

from areno.compat import tree_map_only

LONG_ROW = 8192
"""From so many tokens on, copying attention's output takes less time than computing it."""


class Parked:
    """A tensor on its way to the host and back. Off a CUDA device, it stays where it is."""

    def __init__(self, x: Tensor) -> None:
        self._device = x.device
        self._host: Tensor | None = None
        self._present: Tensor | None = x.detach()
        if x.is_cuda:
            host = torch.empty_like(x, device="cpu", pin_memory=True)
            self._copy(host, x.detach())
            self._host = host

    def leave(self) -> None:
        """Frees the device's memory."""
        if self._host is not None and self._present is not None:
            torch.cuda.current_stream(self._device).wait_event(self._copied)
            self._present = None

    __del__ = leave  # after an error, a copy may still be writing to memory that is about to be reused

    def prefetch(self) -> Tensor:
        if self._present is None:
            assert self._host is not None
            self._present = torch.empty_like(self._host, device=self._device)
            self._copy(self._present, self._host)
        return self._present

    def take(self) -> Tensor:
        x = self.prefetch().detach()
        self.leave()
        return x

    def _copy(self, target: Tensor, source: Tensor) -> None:
        stream = _copying_stream(self._device)
        stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(stream):
            target.copy_(source, non_blocking=True)
        self._copied = stream.record_event()


class Stash:
    """For one call of a layer. `before` is that of the layer before, which the backward pass reaches next."""

    def __init__(self, before: "Stash | None", offloads: bool, keeps_attention: bool) -> None:
        self.offloads, self.keeps_attention, self.runs = offloads, keeps_attention, 0
        self.parked: list[Parked] = []
        self._before = before
        self._results: list[tuple[Any, ...]] = []
        self._next: Iterator[tuple[Any, ...]] = iter(())
        for parked in before.parked if before else ():
            parked.leave()

    @property
    def is_recomputing(self) -> bool:
        return self.runs > 1

    def park(self, x: Tensor) -> Parked:
        self.parked.append(Parked(x))
        return self.parked[-1]

    def run(self, layer: Callable[..., Any], *args: Any) -> Any:
        self.runs, self._next = self.runs + 1, iter(self._results)
        for parked in self._before.parked if self._before and self.is_recomputing else ():
            parked.prefetch()
        token = _current.set(self)
        try:
            return layer(*args)
        finally:
            _current.reset(token)

    def once(self, compute: Callable[[], tuple[Any, ...]]) -> tuple[Any, ...]:
        """`compute()` in the layer's first run, and the same result without the work in its second."""
        if self.is_recomputing:
            return tree_map_only(Parked, Parked.take, next(self._next))
        results = compute()
        self._results.append(tree_map_only(Tensor, self.park, results))
        return results


_current: ContextVar[Stash | None] = ContextVar("stash", default=None)


def current() -> Stash | None:
    """That of the checkpointed layer which is running, if one is."""
    return None if torch.compiler.is_compiling() else _current.get()


@cache
def _copying_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
