"""`areno init`."""

import logging
import os
import re
import shlex
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Annotated

import typer

from areno.errors import InputError

log = logging.getLogger(__name__)

_FIRST_LINES = re.compile(rb"# yaml-language-server: \$schema=\S+/recipe/schema\.json\s+# Needs at least about ")
"""How every recipe from `areno init` starts."""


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

    to = Path(os.path.expanduser(to))  # noqa: PTH111 (pathlib's raises for a name such as ~draft.yaml)
    with _writing(to):
        _check_free(to, Path(data), overwrite)
    if wrong := next((pair for pair in column or [] if "=" not in pair), None):
        raise InputError(f"--column {wrong}: write the part and the column's name, as in --column prompt={wrong}.")
    columns = dict(pair.split("=", 1) for pair in column or [])
    start = load_recipe({"model": model, "data": {"train": data, "columns": columns or None}})

    from areno.cli.first_recipe import first_recipe

    try:
        text = first_recipe(start, to)
    except LayoutError as error:
        raise InputError(f"{error}\nTo `areno init`, give each as an option: --column prompt=NAME") from None
    with _writing(to):
        _check_free(to, Path(data), overwrite)  # again, since reading the data takes a while
        _save(to, text)
    name = shlex.quote(str(to))
    print(f"{text}\nWrote {to}. See what it trains on with `areno check {name}`, then run `areno train {name}`.")


@contextmanager
def _writing(to: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{to}: cannot be written: {error.strerror}.") from None


def _check_free(to: Path, data: Path, overwrite: bool) -> None:
    if not to.exists():
        return
    is_data = data.exists() and to.samefile(data)
    if is_data or not to.is_file() or not (to.suffix.lower() in (".yaml", ".yml") or _is_ours(to)):
        raise InputError(f"{to} is already there, and is no recipe. Name another file with --to.")
    if not overwrite:
        raise InputError(f"{to} is already there. Name another file with --to, or replace it with --overwrite.")


def _is_ours(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(_FIRST_LINES.match(file.read(4096)))


def _save(to: Path, text: str) -> None:
    """A recipe that someone else wrote is kept under another name."""
    from areno.runs import atomic

    to.parent.mkdir(parents=True, exist_ok=True)
    if to.exists() and not _is_ours(to):
        names = (to.with_name(f"{to.name}.{number}.bak") for number in count(1))
        kept = shutil.copy2(to, next(name for name in names if not os.path.lexists(name)))
        log.info(f"`areno init` did not write the earlier {to}, so it is kept as {kept}.")
    atomic.write_text(to.resolve(), text)
