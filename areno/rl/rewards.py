"""Rewards: functions from a completion and its data row to a number. Imports no torch."""

import copy
import inspect
import json
import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from areno.errors import InputError
from areno.recipe import user_code
from areno.recipe.from_python import FUNCTION, GivenReward
from areno.recipe.schema import Reward
from areno.rl import answers

if TYPE_CHECKING:
    from areno.data import Prepared

Fields = Mapping[str, Any]
RewardFunction = Callable[[str, Fields], float]

MATCHERS = {"exact_match": answers.exact_match, "final_number": answers.final_number}
BUILT_IN = (*MATCHERS, "regex", "valid_json")


@dataclass(frozen=True)
class _Term:
    settings: Reward
    function: RewardFunction


class Rewards:
    """A recipe's rewards, loaded. `where` is always the row's place, such as "train.jsonl:12", for messages."""

    def __init__(self, settings: Iterable[Reward]) -> None:
        self._terms: dict[str, _Term] = {}
        files: dict[str, dict[str, Any]] = {}
        for position, entry in enumerate(settings, 1):
            label = entry.name.rpartition(":")[2]
            label = f"{label}_{position}" if label in self._terms else label
            function = _built_in(entry) if entry.name in BUILT_IN else _checked(entry.name, _find(entry, files))
            self._terms[label] = _Term(entry, function)

    def check_all(self, data: "Prepared") -> None:
        for dataset in filter(None, (data.train, data.eval)):
            for row in dataset:
                self.check(row.fields, row.where)

    def check(self, fields: Fields, where: str) -> None:
        """Raises if no completion could earn a built-in reward on this row."""
        for term in self._terms.values():
            name, field = term.settings.name, term.settings.field
            if name not in MATCHERS:
                continue
            if fields.get(field) is None:
                raise InputError(
                    f"{where}: the reward {name} needs a value in the field {field!r}, and the row has "
                    f"{', '.join(map(repr, fields))}. Set the reward's `field` to the one with the answer."
                )
            if name == "final_number" and answers.last_number(_as_text(fields[field])) is None:
                raise InputError(f"{where}: the reward final_number needs a number in the field {field!r}.")

    def __call__(self, completion: str, fields: Fields, where: str) -> dict[str, float]:
        """Each reward's value before weighting, by its short name."""
        return {label: _evaluate(term, completion, fields, where) for label, term in self._terms.items()}

    def total(self, values: Mapping[str, float]) -> float:
        """The weighted sum of what a call returned."""
        return math.fsum(term.settings.weight * values[label] for label, term in self._terms.items())


def _evaluate(term: _Term, completion: str, fields: Fields, where: str) -> float:
    culprit = f"{where}: the reward {term.settings.name}"
    try:
        # A copy, so that a function that edits its row cannot change what the next completion is held against.
        value = term.function(completion, copy.deepcopy(fields))
    except Exception as error:
        raise InputError(f"{culprit} raised {user_code.describe(error)} on the completion {completion!r}.") from error
    try:
        number = math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number):
        raise InputError(f"{culprit} returned {value!r} on the completion {completion!r}. Return a finite number.")
    return number


def _built_in(entry: Reward) -> RewardFunction:
    if entry.name in MATCHERS:
        return lambda completion, fields: MATCHERS[entry.name](completion, _as_text(fields[entry.field]))
    if entry.name == "valid_json":
        return lambda completion, fields: answers.valid_json(completion)
    if not entry.pattern:
        raise InputError("The reward regex needs a pattern, as in {name: regex, pattern: '^[0-9]+$'}.")
    try:
        pattern = re.compile(entry.pattern)
    except re.error as error:
        raise InputError(f"The reward pattern {entry.pattern!r} is not a regular expression: {error}.") from None
    return lambda completion, fields: pattern.search(completion) is not None


def _find(entry: Reward, files: dict[str, dict[str, Any]]) -> RewardFunction:
    """A user's function. `files` holds the globals of the files already run, so that each runs once."""
    if isinstance(entry, GivenReward):
        return entry.function
    path, _, attribute = entry.name.rpartition(":")
    if entry.name.startswith(FUNCTION):
        raise InputError(f"The reward {attribute} is a function from Python. Pass it to `areno.train` in `rewards`.")
    if not path:
        raise InputError(f"There is no reward {entry.name!r}. Use {', '.join(BUILT_IN)} or file.py:function.")
    if path not in files:
        files[path] = user_code.run_file(path, "reward")
    return user_code.pick(files[path], path, attribute, "function", inspect.isfunction)


def _checked(name: str, function: RewardFunction) -> RewardFunction:
    try:
        inspect.signature(function).bind("completion", {})
    except TypeError:
        raise InputError(
            f"The reward {name} takes {inspect.signature(function)}. It must take (completion, row): "
            "one completion's text and its data row."
        ) from None
    return function


def _as_text(answer: Any) -> str:
    return answer if isinstance(answer, str) else json.dumps(answer, ensure_ascii=False)
