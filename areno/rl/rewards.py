"""Rewards: functions from a completion and its data row to a number. Imports no torch."""

import copy
import inspect
import json
import math
import re
import runpy
import traceback
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from areno.errors import InputError
from areno.rl import answers

if TYPE_CHECKING:
    from areno.data import Prepared

Fields = Mapping[str, Any]
RewardFunction = Callable[[str, Fields], float]

MATCHERS = {"exact_match": answers.exact_match, "final_number": answers.final_number}
BUILT_IN = (*MATCHERS, "regex", "valid_json")


class RewardSettings(Protocol):
    """An entry of a recipe's `grpo.rewards`."""

    @property
    def name(self) -> str: ...
    @property
    def weight(self) -> float: ...
    @property
    def field(self) -> str: ...
    @property
    def pattern(self) -> str | None: ...


@dataclass(frozen=True)
class _Term:
    settings: RewardSettings
    function: RewardFunction


class Rewards:
    """A recipe's rewards, loaded. `where` is always the row's place, such as "train.jsonl:12", for messages."""

    def __init__(self, settings: Iterable[RewardSettings]) -> None:
        self._terms: dict[str, _Term] = {}
        files: dict[str, dict[str, Any]] = {}
        for position, entry in enumerate(settings, 1):
            label = entry.name.rpartition(":")[2]
            label = f"{label}_{position}" if label in self._terms else label
            function = _built_in(entry) if entry.name in BUILT_IN else _from_file(entry.name, files)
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
        raise InputError(f"{culprit} raised {_describe(error)} on the completion {completion!r}.") from error
    try:
        number = math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number):
        raise InputError(f"{culprit} returned {value!r} on the completion {completion!r}. Return a finite number.")
    return number


def _built_in(entry: RewardSettings) -> RewardFunction:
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


def _from_file(name: str, files: dict[str, dict[str, Any]]) -> RewardFunction:
    """Loads "file.py:function". `files` holds the globals of the files already run, so that each runs once."""
    path, _, attribute = name.rpartition(":")
    if not path:
        raise InputError(f"There is no reward {name!r}. Use {', '.join(BUILT_IN)} or file.py:function.")
    if not Path(path).is_file():
        raise InputError(f"The reward file {path} does not exist.")
    if path not in files:
        try:
            files[path] = runpy.run_path(path, run_name="areno_rewards")
        except Exception as error:
            raise InputError(f"Loading the reward file {path} raised {_describe(error)}.") from error
    function = files[path].get(attribute)
    if not callable(function):
        defined = [key for key, value in files[path].items() if inspect.isfunction(value)]
        raise InputError(f"{path} has no function {attribute!r}. It has: {', '.join(defined) or 'none'}.")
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


def _describe(error: Exception) -> str:
    """The error and the line that raised it, since the command line shows no traceback."""
    if isinstance(error, SyntaxError):
        return f"{type(error).__name__}: {error}"
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {error} ({Path(frame.filename).name}, line {frame.lineno})"
