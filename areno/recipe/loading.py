"""From a file, a bundled name or a mapping to a checked `Recipe`, and back to a file."""

from collections.abc import Iterable, Mapping
from importlib import resources
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from ruamel.yaml import YAML

from areno.errors import InputError
from areno.recipe.schema import Recipe


def bundled_recipes() -> dict[str, Path]:
    """The recipes that come with areno, by name."""
    folder = Path(str(resources.files("areno.recipes")))
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def load_recipe(source: str | Path | Mapping[str, Any] | Recipe, overrides: Iterable[str] = ()) -> Recipe:
    from areno.recipe.values import FileText

    def tag(v: Any) -> Any:
        if isinstance(v, str):
            v = FileText(v)
            v.folder = path.resolve().parent
        return (
            {k: tag(x) for k, x in v.items()}
            if isinstance(v, dict)
            else [tag(x) for x in v]
            if isinstance(v, list)
            else v
        )

    if isinstance(source, Recipe):
        values = source.model_dump(mode="json")
    elif isinstance(source, Mapping):
        import copy

        values = copy.deepcopy(dict(source))
    else:
        path = Path(source) if Path(source).is_file() else bundled_recipes().get(str(source), Path(source))
        values = {"output": f"runs/{path.stem}", **tag(YAML(typ="safe", pure=True).load(path))}
    for override in overrides:
        key, _, text = override.partition("=")
        *parents, last = key.split(".")
        node = values
        for parent in parents:
            if not isinstance(node.get(parent), dict):
                node[parent] = {"name": node[parent]} if parent == "model" and parent in node else {}
            node = node[parent]
        node[last] = YAML(typ="safe", pure=True).load(text)
    try:
        return Recipe.model_validate(values)
    except ValidationError as error:
        raise InputError(str(error)) from None


def write_recipe(recipe: Recipe, path: Path) -> None:
    """Writes every key, with absolute paths, so that loading the file gives an equal recipe."""
    yaml = YAML()
    yaml.width = 4096
    yaml.dump(recipe.model_dump(mode="json"), path)
