"""From a file, a bundled name or a mapping to a checked `Recipe`, and back to a file."""

import logging
from collections.abc import Callable, Iterable, Mapping
from difflib import get_close_matches
from importlib import resources
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from ruamel.yaml import YAML

from areno.errors import InputError
from areno.recipe.keys import section_at, takes_list
from areno.recipe.methods import METHODS
from areno.recipe.mistakes import explain
from areno.recipe.schema import Recipe
from areno.recipe.stored import as_stored
from areno.recipe.values import Section
from areno.recipe.yaml import Document, Key, key_name

log = logging.getLogger(__name__)


def bundled_recipes() -> dict[str, Path]:
    """The recipes that come with areno, by name."""
    folder = Path(str(resources.files("areno.recipes")))
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def load_recipe(
    source: str | Path | Mapping[str, Any] | Recipe,
    overrides: Iterable[str] = (),
    *,
    complete: Callable[[dict[str, Any]], None] | None = None,
) -> Recipe:
    """Reads and checks a recipe. `overrides` are `dotted.key=value`, with paths relative to the working directory.

    `complete` may add to the values before they are checked.
    """
    places: dict[Key, str]
    if isinstance(source, Recipe | Mapping):
        values, places = _plain(source), {(): "recipe"}
    else:
        values, places = _read(_find(source))
    # `epochs` goes first, since it clears the recipe's `steps`, which would otherwise win over it.
    for override in sorted(overrides, key=lambda override: not override.startswith("train.epochs=")):
        key = _override(values, override)
        places = {known: place for known, place in places.items() if known[: len(key)] != key} | {key: override}
        places |= {key[:end]: override for end in range(len(key)) if key[:end] not in places}
    if complete:
        complete(values)

    def place_of(key: Key) -> str:
        return next(places[key[:end]] for end in range(len(key), -1, -1) if key[:end] in places)

    try:
        recipe = Recipe.model_validate(values)
    except ValidationError as error:
        raise InputError(explain(error, values, place_of)) from None
    for method in (METHODS.keys() & Recipe.model_fields.keys()) - {recipe.method}:
        if getattr(recipe, method) != Recipe.model_fields[method].default and not isinstance(source, Recipe):
            log.warning(f"{place_of((method,))}: `{method}` has no effect, since the method is {recipe.method_name}.")
    return recipe


def write_recipe(recipe: Recipe, path: Path) -> None:
    """Writes every key, with absolute paths, so that loading the file gives an equal recipe."""
    yaml = YAML(typ="safe", pure=True)
    yaml.width, yaml.default_flow_style, yaml.sort_base_mapping_type_on_output = 4096, False, False  # type: ignore[assignment]
    yaml.dump(recipe.model_dump(mode="json"), path)


def _find(source: str | Path) -> Path:
    path, bundled = Path(source).expanduser(), bundled_recipes()
    if path.exists() and not path.is_dir():
        return path
    if str(source) in bundled:
        return bundled[str(source)]
    if path.is_dir():
        inside = path / "recipe.yaml"
        raise InputError(f"{path} is a folder, not a recipe." + (f" Did you mean {inside}?" if inside.exists() else ""))
    near = get_close_matches(str(source), [*map(str, path.parent.glob("*.y*ml")), *bundled], n=1)
    hint = (
        f"Did you mean {near[0]}?" if near else "`areno init` writes one, and `areno recipes` lists the bundled ones."
    )
    raise InputError(f"{source}: no such recipe. {hint}")


def _read(path: Path) -> tuple[dict[str, Any], dict[Key, str]]:
    document = Document.read(path)
    if not isinstance(document.values, dict):
        raise InputError(f"{path}:1: a recipe is a mapping, at the least:\n  model: NAME\n  data:\n    train: FILE")
    places: dict[Key, str] = {key: f"{path}:{line}" for key, line in document.lines.items()}
    return as_stored({"output": f"runs/{path.stem}"} | document.values, path), places | {(): str(path)}


def _plain(value: Any) -> Any:
    """A copy in dicts and lists, which overrides can change."""
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json", exclude_unset=not isinstance(value, Recipe))
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value


def _override(values: dict[str, Any], override: str) -> Key:
    dotted, equals, text = override.partition("=")
    if not equals or not all(dotted.split(".")):
        raise InputError(f"{override}: an override is written key=value, as in train.lr=1e-4.")
    node: Any = values
    section: type[Section] | None = Recipe
    key: Key = ()
    *parents, last = parts = dotted.split(".")
    for part, following in zip(parents, parts[1:], strict=True):
        node, key = _step(node, key, part, override)
        held = node.get(key[-1]) if isinstance(node, dict) else node[key[-1]]
        is_list, section = takes_list(section, key[-1]), section_at(section, key[-1])
        if isinstance(held, list) and section and section.short_for and takes_list(section, section.short_for):
            held = node[key[-1]] = _in_full(held, section)  # `data: [a, b]`
        if is_list and following.isdecimal() and not isinstance(held, list):  # one item, written without brackets
            node[key[-1]] = [] if held is None else [held]
        elif not isinstance(held, dict | list):
            node[key[-1]] = _in_full(held, section)
        node = node[key[-1]]
        if isinstance(node, list) and len(node) == 1 and section and not following.isdecimal():
            node[0] = _in_full(node[0], section)
    node, key = _step(node, key, last, override)
    if key == ("train", "epochs"):
        node.pop("steps", None)
    node[key[-1]] = _value(text, override, key)
    return key


def _in_full(value: Any, section: type[Section] | None) -> dict[str, Any]:
    """The mapping that a short form stands for."""
    if isinstance(value, dict):
        return value
    return {section.short_for: value} if section and section.short_for and value is not None else {}


def _step(node: Any, key: Key, part: str, override: str) -> tuple[Any, Key]:
    """The container in which a part of a dotted key lies, and the key with that part."""
    if isinstance(node, dict):
        return node, (*key, key_name(key, part))
    if part.isdecimal() and len(part) < 10 and int(part) <= len(node):
        node += [None] * (int(part) == len(node))  # the next number adds an item
        return node, (*key, int(part))
    if len(node) == 1 and isinstance(node[0], dict) and not part.isdecimal():
        return _step(node[0], (*key, 0), part, override)
    name = ".".join(map(str, key))
    raise InputError(f"{override}: {name} is a list of {len(node)}. Number the item from 0, as in {name}.0.")


def _value(text: str, override: str, key: Key) -> Any:
    """Brackets and quotes are read as YAML. Anything else is one value, whatever #, * or colon it holds."""
    if text.startswith(("[", "{", '"', "'")):
        return Document(text, override, Path.cwd(), key).values
    try:
        value = Document(text, override, Path.cwd(), key).values
    except InputError:
        return text
    return value if isinstance(value, int | float | None) and "#" not in text else text
