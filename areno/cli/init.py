"""`areno init`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from areno.errors import InputError


def init(
    model: Annotated[str, typer.Argument(help="A hub id, or a folder with a model.")],
    data: Annotated[str, typer.Argument(help="A data file, a folder of them or a glob.")],
    to: Annotated[Path, typer.Option(help="The recipe to write.")] = Path("recipe.yaml"),
    column: Annotated[
        list[str] | None,
        typer.Option(metavar="PART=NAME", help="Say which column is which, as in --column prompt=Frage."),
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a recipe that is already there.")] = False,
) -> None:
    """Write a recipe that suits a model, a data file and this machine."""
    from areno.data.layouts import LayoutError
    from areno.recipe import load_recipe

    if to.exists() and not overwrite:
        raise InputError(f"{to} is already there. Name another file with --to, or replace it with --overwrite.")
    if wrong := next((pair for pair in column or [] if "=" not in pair), None):
        raise InputError(f"--column {wrong}: write the part and the column's name, as in --column prompt={wrong}.")
    columns = dict(pair.split("=", 1) for pair in column or [])
    start = load_recipe({"model": model, "data": {"train": data, "columns": columns or None}})

    from areno.cli.first_recipe import first_recipe

    try:
        text = first_recipe(start, to)
    except LayoutError as error:
        raise InputError(f"{error}\nTo `areno init`, give each as an option: --column prompt=NAME") from None
    try:
        to.parent.mkdir(parents=True, exist_ok=True)
        to.write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(f"{to}: cannot be written: {error.strerror}.") from None
    name = shlex.quote(str(to))
    print(f"{text}\nWrote {to}. See what it trains on with `areno check {name}`, then run `areno train {name}`.")
