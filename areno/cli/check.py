"""`areno check`."""

import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from areno.errors import InputError
from areno.notices import printable

if TYPE_CHECKING:
    from areno.data import Prepared
    from areno.recipe import Recipe
    from areno.recipe.methods import RowForm


def check(
    recipe: Annotated[str, typer.Argument(help="A YAML file, or the name of a bundled recipe.")],
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Changes to the recipe, such as train.lr=1e-4.")
    ] = None,
    dump: Annotated[Path | None, typer.Option(help="Write each kept row's ids and labels to this JSONL file.")] = None,
    show: Annotated[int, typer.Option(min=0, help="How many rows to show.")] = 2,
) -> None:
    """Check a recipe and its data, without loading weights."""
    from areno.data import load_tokenizer, prepare, thinking_mode
    from areno.data.display import describe
    from areno.data.dump import dump_rows
    from areno.recipe import load_recipe, method_of

    checked = load_recipe(recipe, overrides or [])
    if dump:
        _protect_inputs(dump, recipe, checked)
    tokenizer, method = load_tokenizer(checked), method_of(checked)
    data = prepare(checked, tokenizer, quiet=True)

    from areno.objectives.objective import objective_for

    objective = objective_for(checked)
    objective.check(data)

    _show_rows(data, tokenizer, show, method.rows)
    thinking = [f"thinking is {mode}"] if (mode := thinking_mode(data.summary)) else []
    _section(f"Train: {len(data.train):,} rows", [*describe(data.summary["train"]), *thinking])
    if data.eval:
        seen = "{rows:,} rows are also in train; {prompts:,} share their first question with a train row"
        lines = [*describe(data.summary["eval"]), "overlap: " + seen.format(**data.summary["overlap"])]
        _section(f"Eval: {len(data.eval):,} rows", lines)
    if review := list(objective.review(data)):
        _section(f"Method: {method.name}", review)
    if dump:
        print(f"Wrote {dump_rows(data, dump):,} rows to {dump}.\n")
    steps = checked.train.total_steps(len(data.train))
    lines = [_describe_sharing(checked, data), *_describe_run(checked, data, tokenizer)]
    _section(f"Run: {steps:,} steps of {checked.train.batch_size} rows", lines)


def _protect_inputs(dump: Path, source: str, recipe: "Recipe") -> None:
    from areno.data.readers import files_of

    inputs = [Path(source), *(file for source in recipe.sources for file in files_of(source))]
    if dump.exists() and any(file.exists() and dump.samefile(file) for file in inputs):
        raise InputError(f"--dump {dump} would overwrite the recipe or its data. Name another file.")


def _show_rows(data: "Prepared", tokenizer: Any, count: int, form: "RowForm") -> None:
    from areno.data.display import CLOSE, OPEN, highlighted, nearby

    titles = ["" if kind == "conversation" else f", {kind}" for kind in form.sequences]
    legend = f", {OPEN}trained{CLOSE} in brackets" if form.has_answers else ""
    for index in range(min(count, len(data.train))):
        row = data.train[index]
        for title, side in zip(titles, row.sides, strict=True):
            for number, sequence in enumerate(side, 1):
                part = f", sequence {number} of {len(side)}" if len(side) > 1 else ""
                _print(printable(f"{nearby(row.where)}{title}{part}: {len(sequence):,} tokens{legend}"), "bold")
                _print(highlighted(sequence, tokenizer) + "\n")


def _describe_sharing(recipe: "Recipe", data: "Prepared") -> str:
    """Whether the model can share, and what its scans would take back of the saving, only a run finds out."""
    from areno.data.prefixes import Sharing
    from areno.trainer.schedule import Schedule
    from areno.trainer.sharing import ruled_out
    from areno.trainer.sharing.saving import LEAST_SAVING, saving, shortest_prefix

    obstacle, shortest = ruled_out(recipe, data.has_images), shortest_prefix(recipe)
    if data.has_images:
        return f"no prefixes are shared: {obstacle}"
    share = saving(recipe, Schedule(recipe.train, data.train), Sharing(shortest)).tokens
    found = f"{share:.0%} of a step's tokens repeat a prefix" + (f" of {shortest} or more" if shortest > 1 else "")
    if obstacle:
        return f"{found}; they are computed again, because {obstacle}"
    if recipe.engine.share_prefixes == "auto" and share < LEAST_SAVING:
        return f"{found}, too few for sharing to pay"
    return f"{found}, and are computed once if the model allows"


def _describe_run(recipe: "Recipe", data: "Prepared", tokenizer: Any) -> Iterator[str]:
    folder = Path(recipe.model.name)
    if folder.is_dir() and not (folder / "config.json").exists() and "model_type" not in recipe.model.config:
        yield f"{folder} has a tokenizer but no config.json: enough to check data, but not to train"
        return

    from areno.trainer.estimate import estimate_run, gigabytes
    from areno.trainer.fitting import remedy

    memory = estimate_run(recipe, data.train, tokenizer)
    dtype = str(memory.dtype).removeprefix("torch.")
    parts = {"weights": memory.weights, "optimiser": memory.optimizer, "activations": memory.activations}
    shares = ", ".join(f"{name} {gigabytes(size)}" for name, size in parts.items())
    yield f"{memory.trainable_parameters:,} trainable parameters; the model has {memory.parameters:,}, in {dtype}"
    yield f"estimated memory: {gigabytes(memory.fastest)} at full speed ({shares})"
    yield f"with checkpointing and one row at a time, as far as the recipe allows: {gigabytes(memory.least)}"
    yield f"{memory.device} has {gigabytes(memory.available)}: " + (
        "it fits" if memory.fits else f"too little. {remedy(recipe, data.train, memory)}"
    )


def _section(title: str, lines: Iterable[str]) -> None:
    _print(title, "bold")
    print("".join(f"  {line}\n" for line in lines))


def _print(text: Any, style: str | None = None) -> None:
    """In colour, so `text` must be `printable` already."""
    from rich.console import Console

    file = getattr(sys.stdout, "unfiltered", None) if sys.stdout.isatty() or "FORCE_COLOR" in os.environ else None
    Console(file=file, markup=False, highlight=False, emoji=False, soft_wrap=True).print(text, style=style)
