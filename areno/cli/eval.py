"""`areno eval`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from areno.cli.options import Base, RunOrModel

NOT_SHARES = ("loss", "perplexity", "reward", "turns", "calls")


def eval(
    run: RunOrModel,
    data: Annotated[Path | None, typer.Option(metavar="FILE", help="Rows to score. [default: the run's]")] = None,
    answers: Annotated[int, typer.Option(min=0, help="Generate answers for this many rows.")] = 100,
    max_new_tokens: Annotated[
        int | None, typer.Option(min=1, help="Longest answer. [default: twice the longest in the data]")
    ] = None,
    base: Base = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Score a run beside the model that it started from."""
    from areno.evaluation.scores import score_models
    from areno.trainer.reopen import saved_model

    with saved_model(run, base) as saved:
        scores = score_models(saved, data, asked=answers, max_new_tokens=max_new_tokens)
    if as_json:
        print(json.dumps(scores, indent=2))
        return
    names = [name for name in ("base", "tuned", "model") if name in scores]
    width = max([14, *map(len, scores[names[0]])]) + 2
    print(" " * width + "".join(f"{name:>12}" for name in names))
    for metric in scores[names[0]]:
        kind, slash, source = metric.partition("/")
        is_number = kind in NOT_SHARES or kind.endswith("_calls")
        label, style = kind.replace("_", " ") + slash + source, ">12.4f" if is_number else ">12.1%"
        print(label.ljust(width) + "".join(format(scores[name][metric], style) for name in names))
    rows = f"{scores['rows']:,} rows" + ("" if data else ", which the run held out")
    calls = f", with {scores['tool_calls']:,} tool calls to make" if "tool_calls" in scores else ""
    print(f"\n{rows}; answers were generated for {scores['answered']:,}{calls}.")
