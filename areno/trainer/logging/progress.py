"""Loss, tokens per second and time left: as a bar in a terminal or a notebook, and elsewhere as a line now and then."""

import logging
import sys
import time
from datetime import timedelta

import rich.progress
from rich.console import Console

from areno.trainer.logging.listener import Listener, Metrics

log = logging.getLogger(__name__)


def progress(done: int, steps: int, *, may_draw: bool) -> "Progress":
    console = Console(stderr=True)
    if may_draw and console.is_jupyter:
        return NotebookBar(done, steps)
    return TerminalBar(done, steps, console) if may_draw and console.is_terminal else Progress(done, steps)


class Progress(Listener):
    seconds_between = 10.0

    def __init__(self, done: int, steps: int) -> None:
        self.step, self.steps, self.status = done, steps, ""
        self._shown = -float("inf")
        self._first: tuple[int, float] | None = None
        """The first step, and when it was heard. The time left goes by the pace since then, pauses included."""
        self._busy = 0.0
        """The seconds that the steps since then took. A step is heard late, so the clock alone may show less."""

    def hear(self, record: Metrics) -> None:
        if "lr" not in record:
            figures = {name: float("nan") if value is None else value for name, value in record.items()}
            log.info("step %d: %s", figures.pop("step"), ", ".join(f"{name} {x:.4f}" for name, x in figures.items()))
            return
        self.step, now, speed = record["step"], time.monotonic(), record["tokens_per_second"]
        first, then = self._first = self._first or (self.step, now)
        pace = record["tokens"] / (speed or 1)
        if self.step > first:
            self._busy += pace
            pace = max(now - then, self._busy) / (self.step - first)
        left = timedelta(seconds=min(round(pace * (self.steps - self.step)), 10**13))
        losses = [f"{name} {record[name]:.4f}" for name in ("loss", "reward") if record.get(name) is not None]
        self.status = "  ".join([*losses, f"{speed:,.0f} tokens/s", f"{left} left"])
        if now - self._shown >= self.seconds_between or self.step == self.steps:
            self._shown = now
            self.show("training")

    def show(self, activity: str) -> None:
        log.info("step %d/%d  %s", self.step, self.steps, self.status)


class Bar(Progress):
    """Redrawn in place, so it can also say what goes on between steps."""

    seconds_between = 0.25

    def turn_to(self, activity: str) -> None:
        self.show(activity)

    def close(self) -> None:
        self.show("trained")


class TerminalBar(Bar):
    def __init__(self, done: int, steps: int, console: Console) -> None:
        super().__init__(done, steps)
        self._bar = rich.progress.Progress(
            rich.progress.TextColumn("{task.description:<10}"),
            rich.progress.BarColumn(bar_width=20),
            rich.progress.MofNCompleteColumn(),
            rich.progress.TextColumn("{task.fields[status]}"),
            console=console,
            refresh_per_second=4,
            redirect_stdout=sys.stdout.isatty(),  # what a callback prints into a pipe stays there
        )
        self._task = self._bar.add_task("training", total=steps, completed=done, status="")
        self._bar.start()

    def show(self, activity: str) -> None:
        self._bar.update(self._task, description=activity, completed=self.step, status=self.status)

    def close(self) -> None:
        super().close()
        self._bar.stop()


class NotebookBar(Bar):
    """rich's own bar would need ipywidgets, and would be gone from the saved notebook."""

    def __init__(self, done: int, steps: int) -> None:
        from IPython.display import display

        super().__init__(done, steps)
        self._output = display(self._content("training"), raw=True, display_id=True)

    def show(self, activity: str) -> None:
        self._output.update(self._content(activity), raw=True)

    def _content(self, activity: str) -> dict[str, str]:
        text = f"{activity} {self.step}/{self.steps}  {self.status}"
        bar = f'<progress value="{self.step}" max="{self.steps}"></progress>'
        return {"text/plain": text, "text/html": f'{bar} <code style="white-space: pre">{text}</code>'}
