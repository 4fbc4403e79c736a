"""`areno report`."""

from pathlib import Path
from typing import Annotated

import typer

from areno.errors import InputError


def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Run folders, finished or not.")],
    to: Annotated[
        Path | None, typer.Option(help="The page to write. [default: RUN/report.html, or comparison.html for several]")
    ] = None,
) -> None:
    """Write a page with a run's curves and answers, or compare runs."""
    from areno.evaluation.report import write_report
    from areno.runs.folder import RunFolder

    if to is None:
        to = RunFolder.open(runs[0]).path / "report.html" if len(runs) == 1 else Path("comparison.html")
    if to.suffix not in (".html", ".htm"):
        raise InputError(f"--to: expected the name of an .html file, got {to}.")
    to.parent.mkdir(parents=True, exist_ok=True)
    write_report(runs, to)
    print(to.resolve().as_uri())
