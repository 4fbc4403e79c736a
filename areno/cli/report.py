"""`areno report`."""

from pathlib import Path
from typing import Annotated

import typer

from areno.errors import InputError, is_full_disk


def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Run folders, finished or not.")],
    to: Annotated[
        Path | None, typer.Option(help="The page to write. [default: RUN/report.html, or comparison.html for several]")
    ] = None,
) -> None:
    """Write a page with a run's curves and answers, or compare runs."""
    from areno.evaluation.report import is_report, write_report
    from areno.runs.folder import RunFolder, user_path

    first = RunFolder.holding(runs[0]).path
    to = user_path(to or (first / "report.html" if len(runs) == 1 else "comparison.html"))
    if to.suffix not in (".html", ".htm"):
        raise InputError(f"--to: expected the name of an .html file, got {to}.")
    if to.exists() and not is_report(to):
        raise InputError(f"{to} is not a report of areno, so it is not replaced. Name another file with --to")
    try:
        to.parent.mkdir(parents=True, exist_ok=True)
        write_report(runs, to)
    except OSError as error:
        if is_full_disk(error):
            raise
        raise InputError(f"cannot write {to}: {error.strerror}. Name another file with --to") from error
    print(to.resolve().as_uri())
