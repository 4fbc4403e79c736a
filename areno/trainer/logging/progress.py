"""The progress bar: loss, tokens per second and time left. Where there is no terminal, a line now and then."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

log = logging.getLogger(__name__)

SECONDS_BETWEEN_LINES = 10


class ProgressBar:
    def __init__(self, done: int, steps: int, *, shown: bool) -> None:
        console = Console(stderr=True)
        self._drawn = shown and (console.is_terminal or console.is_jupyter)
        self._bar = Progress(
            TextColumn("{task.description:<10}"),
            BarColumn(bar_width=20),
            MofNCompleteColumn(),
            TextColumn("{task.fields[status]}"),
            console=console,
            refresh_per_second=4,
        )
        self._task = self._bar.add_task("training", total=steps, completed=done, status="")
        self._steps, self._told = steps, -float("inf")
        self._first: tuple[int, float] | None = None
        """The first step, and when it ended. The time left goes by the pace since then, pauses included."""

    def __enter__(self) -> "ProgressBar":
        if self._drawn:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._drawn:
            self._bar.stop()

    def advance(self, line: dict[str, Any]) -> None:
        step, now = line["step"], time.monotonic()
        first, then = self._first = self._first or (step, now)
        pace = (now - then) / (step - first) if step > first else line["tokens"] / (line["tokens_per_second"] or 1)
        left = timedelta(seconds=round(pace * (self._steps - step)))
        figures = [f"{name} {line[name]:.4f}" for name in ("loss", "reward") if line.get(name) is not None]
        status = "  ".join([*figures, f"{line['tokens_per_second']:,.0f} tokens/s", f"{left} left"])
        if self._drawn:
            self._bar.update(self._task, completed=step, status=status)
        elif now - self._told > SECONDS_BETWEEN_LINES or step == self._steps:
            self._told = now
            log.info("step %d/%d  %s", step, self._steps, status)

    @contextmanager
    def showing(self, activity: str) -> Iterator[None]:
        self._bar.update(self._task, description=activity)
        yield
        self._bar.update(self._task, description="training")
