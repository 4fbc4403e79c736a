"""What `areno.train` takes beside a recipe, as entries of that recipe.

A stored recipe has only the keys of `Source` and `Reward`. So it names rows by the file in the run folder that keeps
them, and a function as `python:NAME`, which only another call of `areno.train` can supply.
"""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from areno.errors import InputError
from areno.recipe.loading import load_recipe
from areno.recipe.methods import method_of
from areno.recipe.schema import Recipe, Reward, Source

SAVED_ROWS = {"train": "saved_train_data.jsonl", "eval": "saved_eval_data.jsonl"}
FUNCTION = "python:"


class GivenRows(Source):
    """Rows from memory. Nothing is written to the run folder until the run is sure to start, so `path` is yet to be."""

    argument: str
    """What messages call them, in place of a file's name."""
    draft: Path
    """Where they are meanwhile."""


class GivenReward(Reward):
    function: Callable[..., Any]


def load_with(source: Any, drafts: Mapping[str, Path], rewards: Sequence[Callable[..., Any]]) -> Recipe:
    """The recipe, with the files of `drafts` as its `train` and `eval` data, and with `rewards` after its own."""
    functions = _by_name(rewards)

    def complete(values: dict[str, Any]) -> None:
        if drafts:
            data = values.get("data") or {}
            values["data"] = (data if isinstance(data, dict) else {"train": data}) | dict(drafts)
        if functions and isinstance(grpo := values.get("grpo") or {}, dict):
            listed = grpo.get("rewards") or []
            listed = listed if isinstance(listed, list) else [listed]
            names = [entry.get("name") if isinstance(entry, dict) else entry for entry in listed]
            values["grpo"] = grpo | {"rewards": listed + [name for name in functions if name not in names]}

    recipe = load_recipe(source, complete=complete)
    if functions and not method_of(recipe).rewards:
        raise InputError(f"rewards: the method {recipe.method_name} has no use for them. Set `method: grpo`.")
    for split, draft in drafts.items():
        path = str(recipe.output.absolute() / SAVED_ROWS[split])
        setattr(recipe.data, split, [GivenRows(path=path, argument=f"{split}_data", draft=draft)])
    recipe.grpo.rewards = [
        GivenReward(**dict(entry), function=functions[entry.name]) if entry.name in functions else entry
        for entry in recipe.grpo.rewards
    ]
    return recipe


def _by_name(functions: Sequence[Callable[..., Any]]) -> dict[str, Callable[..., Any]]:
    named: dict[str, Callable[..., Any]] = {}
    for position, function in enumerate(functions, 1):
        inner = getattr(function, "func", function)  # of a `functools.partial`
        name = FUNCTION + getattr(inner, "__name__", type(inner).__name__).strip("<>")
        named[f"{name}_{position}" if name in named else name] = function
    return named
