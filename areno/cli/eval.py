"""`areno eval`."""

import json
from pathlib import Path
from typing import Annotated

import typer

NOT_SHARES = ("loss", "perplexity", "reward")


def eval(
    run: Annotated[str, typer.Argument(help="A run folder, or a model's folder or hub id.")],
    data: Annotated[Path | None, typer.Option(metavar="FILE", help="Rows to score. [default: the run's]")] = None,
    answers: Annotated[int, typer.Option(min=0, help="Generate answers for this many rows.")] = 100,
    max_new_tokens: Annotated[
        int | None, typer.Option(min=1, help="Longest answer. [default: twice the longest in the data]")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Score a run beside the model that it started from."""
    from areno.evaluation.scores import score_models
    from areno.models.saved import SavedModel

    scores = score_models(SavedModel.open(run), data, asked=answers, max_new_tokens=max_new_tokens)
    if as_json:
        print(json.dumps(scores, indent=2))
        return
    names = [name for name in ("base", "tuned", "model") if name in scores]
    print(" " * 16 + "".join(f"{name:>12}" for name in names))
    for metric in scores[names[0]]:
        style = ">12.4f" if metric in NOT_SHARES else ">12.1%"
        print(f"{metric.replace('_', ' '):16}" + "".join(format(scores[name][metric], style) for name in names))
    print(f"\n{scores['rows']:,} rows; answers were generated for {scores['answered']:,}.")
