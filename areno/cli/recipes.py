"""`areno recipes`."""

from typing import Annotated

import typer

from areno.errors import InputError


def recipes(name: Annotated[str | None, typer.Argument(help="Print this recipe in full.")] = None) -> None:
    """List the bundled recipes, or print one."""
    from areno.recipe import bundled_recipes

    texts = {recipe: file.read_text(encoding="utf-8") for recipe, file in bundled_recipes().items()}
    if name is None:
        width = max(map(len, texts))
        for recipe, text in texts.items():
            print(f"{recipe:{width}}  {_purpose(text)}")
        print("\nRun one with `areno train NAME`, or read it with `areno recipes NAME`.")
    elif name in texts:
        print(texts[name], end="")
    else:
        raise InputError(f"There is no bundled recipe {name!r}. Choose from: {', '.join(texts)}.")


def _purpose(text: str) -> str:
    """A recipe's first comment line, other than the one that points editors to the schema."""
    comments = (line[1:].strip() for line in text.splitlines() if line.startswith("#"))
    return next((comment for comment in comments if not comment.startswith("yaml-language-server")), "")
