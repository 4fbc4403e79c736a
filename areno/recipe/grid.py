"""A sweep's grid: overrides with several values, and the recipe of each combination."""

import hashlib
import json
import math
import re
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import NamedTuple

from areno.errors import InputError
from areno.recipe.loading import load_recipe
from areno.recipe.schema import Recipe

MOST_RUNS = 1000

_TOKEN = re.compile(r"""(?<!\w)(?:"(?:[^"\\]|\\.)*"|'[^']*')|.""", re.DOTALL)


class Trial(NamedTuple):
    """One combination."""

    varied: dict[str, str]
    """The values, as they were typed, of the keys that have several."""
    overrides: list[str]
    """All that `areno train` needs beside the recipe, with an `output` of its own."""
    folder: Path
    recipe: Recipe | InputError
    """Or why these values do not go together."""


def trials(recipe: str, overrides: Sequence[str]) -> list[Trial]:
    """In order, with the last key changing fastest. Raises unless at least one of them can be trained."""
    choices = _choices(overrides)
    keys = [key for key, values in choices.items() if len(values) > 1]
    if not keys or "output" in keys:
        raise InputError("a sweep needs a key other than `output` with several values, as in train.lr=1e-4,3e-4")
    if (count := math.prod(map(len, choices.values()))) > MOST_RUNS:
        raise InputError(f"these values make {count:,} combinations, and a sweep takes at most {MOST_RUNS:,}")

    combinations = [dict(zip(choices, values, strict=True)) for values in product(*choices.values())]
    recipes = [_checked(recipe, combination) for combination in combinations]
    output = next((own.output for own in recipes if isinstance(own, Recipe)), None)
    if output is None:
        raise InputError(str(recipes[0]))
    found = []
    for combination, own in zip(combinations, recipes, strict=True):
        varied = {key: combination[key] for key in keys}
        folder = output / _folder_name(varied)
        placed = combination | {"output": json.dumps(str(folder), ensure_ascii=False)}
        found.append(Trial(varied, _as_overrides(placed), folder, own))
    return found


def _choices(overrides: Sequence[str]) -> dict[str, list[str]]:
    choices: dict[str, list[str]] = {}
    for override in overrides:
        key, _, text = override.partition("=")
        values = _split(text)
        if not all(values):
            raise InputError(f"{override}: write a key's values as in train.lr=1e-4,3e-4, with no space after a comma")
        if key in choices:
            raise InputError(f"{key} is given twice. Write its values together, as in {key}={choices[key][0]},{text}")
        choices[key] = list(dict.fromkeys(values))
    return choices


def _split(text: str) -> list[str]:
    """At the commas outside brackets and quotes."""
    values, depth = [""], 0
    for token in _TOKEN.findall(text):
        depth += (token in ("[", "{")) - (token in ("]", "}"))
        if token == "," and depth <= 0:
            values.append("")
        else:
            values[-1] += token
    return [value.strip() for value in values]


def _checked(recipe: str, combination: dict[str, str]) -> Recipe | InputError:
    try:
        return load_recipe(recipe, _as_overrides(combination))
    except InputError as error:
        return error


def _as_overrides(values: dict[str, str]) -> list[str]:
    return [f"{key}={value}" for key, value in values.items()]


def _folder_name(varied: dict[str, str]) -> str:
    """It does not depend on the order of the keys, or on the sweep's other values, so a sweep can be widened."""
    spelt = ",".join(sorted(_as_overrides(varied)))
    name = re.sub(r"[^\w.,=+-]+", "_", spelt, flags=re.ASCII)[:100]
    return name if name == spelt else f"{name}-{hashlib.sha256(ascii(spelt).encode()).hexdigest()[:6]}"
