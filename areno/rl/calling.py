"""Calls to a user's functions, plain or async: each within a time limit, and those that wait side by side.

A plain function starts out on the main thread, one call after another. Much reward code works nowhere else, since it
uses signals or shares state, and threads would not make Python compute any faster. Once a function has shown that it
spends its time waiting, as for a judge or a subprocess, its calls go to threads.
"""

import asyncio
import inspect
import logging
import signal
import threading
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from multiprocessing.pool import AsyncResult, ThreadPool
from typing import Any, NamedTuple

from areno.recipe.schema import Function

log = logging.getLogger(__name__)

WORKERS = 32
SHORTEST_WAIT = 0.02
"""In seconds. A call has waited if it took this long, and computed for less than a tenth of that time."""
WAITS_IN_A_ROW = 2
"""On a busy machine, any single call can look as if it had waited."""


class Result(NamedTuple):
    value: Any = None
    error: BaseException | None = None
    timed_out: bool = False


class _OutOfTime(BaseException):
    """Not an `Exception`, which the function might catch."""


class Caller:
    """Makes the calls of one function, under the `timeout` and the `workers` of its entry in the recipe."""

    def __init__(self, function: Callable[..., Any], name: str, settings: Function) -> None:
        self.name, self.seconds = name, settings.timeout
        is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        self.workers = settings.workers if settings.workers != "auto" else WORKERS if is_async else 1
        self._adapts, self._waits = settings.workers == "auto", 0

    def here(self, call: Callable[[], Any]) -> Result:
        start, computed = time.perf_counter(), time.thread_time()
        if hasattr(signal, "SIGALRM") and threading.current_thread() is threading.main_thread():
            try:
                with _alarm(self.seconds):
                    result = self._attempt(call)
            except _OutOfTime:
                result = Result(timed_out=True)
        else:
            result = self.on_a_thread(call)
        took = time.perf_counter() - start
        self._note(waited=took > SHORTEST_WAIT and time.thread_time() - computed < took / 10)
        return result

    def on_a_thread(self, call: Callable[[], Any]) -> Result:
        """A thread cannot be stopped. One that is late is left behind, and does not hold up the program's exit."""
        results: list[Result] = []
        thread = threading.Thread(target=lambda: results.append(self._attempt(call)), daemon=True)
        thread.start()
        thread.join(self.seconds)
        return results[0] if results else Result(timed_out=True)

    def _attempt(self, call: Callable[[], Any]) -> Result:
        try:
            value = call()
            if not inspect.isawaitable(value):
                return Result(value)
            return asyncio.run_coroutine_threadsafe(_awaited(value, self.seconds), _event_loop()).result()
        except (Exception, SystemExit) as error:  # code that a model wrote may well call `exit`
            return Result(error=error)

    def _note(self, waited: bool) -> None:
        self._waits = self._waits + 1 if waited else 0
        if self._adapts and self._waits == WAITS_IN_A_ROW:
            self.workers = WORKERS
            log.info(f"{self.name} waits, so up to {WORKERS} calls now run side by side. `workers: 1` prevents that")


def call_all(calls: Sequence[tuple[Caller, Callable[[], Any]]]) -> list[Result]:
    """The result of each call. Those that go to threads are started first, and run while the others are made."""
    results: dict[int, Result | AsyncResult[Result]] = {}
    pools: dict[Caller, ThreadPool] = {}
    with ExitStack() as stack:
        for number, (caller, call) in sorted(enumerate(calls), key=lambda entry: entry[1][0].workers == 1):
            if caller.workers == 1:
                results[number] = caller.here(call)
                continue
            if caller not in pools:  # unlike an executor, such a pool does not wait for its calls on Ctrl-C
                pools[caller] = stack.enter_context(ThreadPool(min(caller.workers, len(calls))))
            results[number] = pools[caller].apply_async(caller.on_a_thread, [call])
        ordered = (results[number] for number in range(len(calls)))
        return [result if isinstance(result, Result) else result.get() for result in ordered]


async def _awaited(value: Awaitable[Any], seconds: float) -> Result:
    async def attempt() -> Result:
        try:
            return Result(await value)
        except (Exception, SystemExit) as error:  # the latter would end the event loop
            return Result(error=error)

    try:
        return await asyncio.wait_for(attempt(), seconds)
    except asyncio.TimeoutError:
        return Result(timed_out=True)


@cache
def _started_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


_LOOP_LOCK = threading.Lock()


def _event_loop() -> asyncio.AbstractEventLoop:
    """One for the whole process, since an async client belongs to the loop on which it was first used."""
    with _LOOP_LOCK:
        return _started_loop()


@contextmanager
def _alarm(seconds: float) -> Iterator[None]:
    """Raises `_OutOfTime` inside. An earlier alarm is the function's own, and goes to the handler that it had."""
    deadline = time.monotonic() + seconds

    def ring(*arguments: Any) -> None:
        if not callable(handler) or time.monotonic() >= deadline:
            raise _OutOfTime
        handler(*arguments)

    handler = signal.signal(signal.SIGALRM, ring)
    timer = signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, *timer)
        signal.signal(signal.SIGALRM, handler or signal.SIG_DFL)
