"""`areno sweep`"""

from __future__ import annotations

import logging
from datetime import timedelta
from typing import TYPE_CHECKING, Annotated

import typer

from areno.cli.options import Devices, RecipeFile
from areno.errors import InputError

if TYPE_CHECKING:
    from areno.evaluation.ranking import Standing
    from areno.recipe.grid import Trial

log = logging.getLogger(__name__)


def sweep(
    recipe: RecipeFile,
    overrides: Annotated[
        list[str],
        typer.Argument(metavar="KEY=VALUE,VALUE...", help="The values to try, such as train.lr=1e-4,3e-4."),
    ],
    resume: Annotated[
        bool, typer.Option("--resume/--overwrite", help="Go on with the runs that are there, or replace them.")
    ] = True,
    devices: Devices = 1,
) -> None:
    """Train each combination of values, and rank the runs."""
    from areno.evaluation.ranking import rank, shared_criterion
    from areno.evaluation.report import is_report, write_report
    from areno.recipe.grid import trials

    grid = trials(recipe, overrides)
    criterion = shared_criterion([trial.recipe for trial in grid if not isinstance(trial.recipe, InputError)])
    page = grid[0].folder.with_name("sweep.html")
    if page.exists() and not is_report(page):
        raise InputError(f"{page} is not a report of areno, and the sweep would replace it. Set another `output`")
    if not criterion.metric.startswith("eval_"):
        log.warning("without data.eval, the runs are ranked by their last training steps, which rewards overfitting")
    for trial in grid:
        if isinstance(trial.recipe, InputError):
            log.warning("%s is left out: %s", trial.folder.name, trial.recipe)

    finished = _train_each(recipe, grid, "--resume" if resume else "--overwrite", devices)
    standings = rank([trial.folder for trial in finished], criterion)
    _print_table(grid, standings, criterion.metric)
    if standings:
        write_report([standing.run for standing in standings], page)
        print(f"\nbest    {standings[0].result}\nreport  {page}")
    raise typer.Exit(0 if len(finished) == len(grid) else 1)


def _train_each(recipe: str, grid: list[Trial], flag: str, devices: int) -> list[Trial]:
    """Gives those that finished. Each run has a process of its own, so that no crash or leak of memory outlives it."""
    from areno.trainer.distributed.launch import launch
    from areno.trainer.stopping import stop_requests

    finished, valid = [], [trial for trial in grid if not isinstance(trial.recipe, InputError)]
    with stop_requests() as signals:
        for number, trial in enumerate(valid, 1):
            log.info("\nrun %d of %d: %s", number, len(valid), trial.folder)
            status = launch(devices, ["train", flag, "--", recipe, *trial.overrides], signals)
            if signals:
                log.info("the sweep stopped in run %d of %d; give it again with --resume to go on", number, len(valid))
                raise typer.Exit(1)
            if status:
                log.warning("%s failed, and the sweep goes on", trial.folder.name)
            else:
                finished.append(trial)
    return finished


def _print_table(grid: list[Trial], standings: list[Standing], metric: str) -> None:
    unranked = {trial.folder: trial for trial in grid}
    rows = [["", *grid[0].varied, metric, "step", "time"]]
    for place, (run, value, step, seconds) in enumerate(standings, 1):
        figures = ["not finite" if value is None else f"{value:.4f}", str(step), str(timedelta(seconds=round(seconds)))]
        rows.append([str(place), *unranked.pop(run).varied.values(), *figures])
    for trial in unranked.values():
        outcome = "refused" if isinstance(trial.recipe, InputError) else "failed"
        rows.append(["", *trial.varied.values(), outcome, "", ""])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    print("", *("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows), sep="\n")
