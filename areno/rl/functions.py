"""The forms of a reward function: areno's `f(completion, row)`, and TRL's `f(prompts, completions, **columns)`."""

import copy
import inspect
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any

from areno.data import Row
from areno.data.messages import Message, as_text
from areno.errors import InputError
from areno.recipe.schema import Reward
from areno.rl.environment import Environment
from areno.rl.episodes import Episode, assistant

_LISTS = {"prompts", "completions", "completion_ids"}
_HELPERS = {"trainer_state", "log_metric", "log_extra", "environments"}


@dataclass
class Step:
    """How far the run has come, and what the functions log while they score it."""

    done: int = 0
    total: int = 0
    metrics: list[tuple[str, float]] = field(default_factory=list)
    columns: dict[str, list[Any]] = field(default_factory=dict)
    """Each has a value for each episode."""


class RewardFunction:
    """One of a recipe's rewards. Unless a subclass says otherwise, it is called for each episode."""

    def __init__(self, entry: Reward) -> None:
        self.entry = entry
        self.function: Callable[..., Any] = self

    def __call__(self, episode: Episode) -> Any:
        raise NotImplementedError

    def calls(self, episodes: Sequence[Episode], step: Step) -> list[tuple[Sequence[Episode], Callable[[], Any]]]:
        """The calls that score these episodes, each with those that it scores."""
        return [([episode], partial(self, episode)) for episode in episodes]

    def numbers(self, value: Any, count: int) -> list[float | None]:
        """What a call returned for `count` episodes. A `ValueError` says what it should have returned."""
        return [None if value is None else _finite(value, "a finite number")]

    def check(self, rows: Iterable[Row]) -> None:
        """Raises for data on which the reward cannot work."""

    def right_answer(self, row: Row) -> Message | None:
        answer = row.fields.get(self.entry.field)
        if self.entry.field == "answer" and row.chat["answer"]:
            return row.chat["answer"]
        return None if answer is None else assistant(as_text(answer), [])


class PerCompletion(RewardFunction):
    def __init__(self, entry: Reward, function: Callable[..., Any]) -> None:
        super().__init__(entry)
        self.function = function

    def __call__(self, episode: Episode) -> Any:
        # A copy, so that a function that edits its row cannot change what the next completion is held against.
        return self.function(episode.text, copy.deepcopy(episode.row.fields))

    def numbers(self, value: Any, count: int) -> list[float | None]:
        return [_finite(value, "a finite number")]


class OfEnvironment(RewardFunction):
    """Its `get_reward`."""

    def __init__(self, environment: Environment) -> None:
        super().__init__(Reward(**environment.settings.model_dump()))
        self.function = environment.kind.get_reward

    def __call__(self, episode: Episode) -> Any:
        return episode.environment.get_reward()

    def right_answer(self, row: Row) -> None:
        """The data does not say which calls would earn it."""


class AsInTrl(RewardFunction):
    """One call gets all of the episodes, since such a function may compare them with each other."""

    def __init__(self, entry: Reward, function: Callable[..., Any]) -> None:
        super().__init__(entry)
        self.function = function
        parameters = inspect.signature(function).parameters.values()
        named = [own for own in parameters if own.kind not in (own.VAR_POSITIONAL, own.VAR_KEYWORD)]
        self._named = None if _takes_any_keyword(function) else {own.name for own in named}
        self._needed = {own.name for own in named if own.default is own.empty} - _LISTS - _HELPERS
        self._columns = set(self._needed)

    def check(self, rows: Iterable[Row]) -> None:
        self._columns = {column for row in rows for column in row.fields}
        if missing := self._needed - self._columns:
            raise InputError(
                f"The reward {self.entry.name} takes `{min(missing)}`, but no row has such a column. "
                f"The columns are {', '.join(map(repr, sorted(self._columns)))}."
            )

    def calls(self, episodes: Sequence[Episode], step: Step) -> list[tuple[Sequence[Episode], Callable[[], Any]]]:
        columns = self._columns.union(*(episode.row.fields for episode in episodes))
        columns -= {"prompt", "completion"} - self._needed  # TRL does not pass these
        arguments: dict[str, Any] = {name: [own.row.fields.get(name) for own in episodes] for name in sorted(columns)}
        arguments["prompts"], arguments["completions"] = map(list, zip(*map(_as_the_row_has_it, episodes), strict=True))
        arguments["completion_ids"] = [episode.ids for episode in episodes]
        arguments = {name: list(map(copy.deepcopy, values)) for name, values in arguments.items()} | {
            "trainer_state": SimpleNamespace(global_step=step.done, max_steps=step.total),
            "log_metric": lambda name, value: step.metrics.append((name, float(value))),
            "log_extra": lambda column, values: step.columns.update({column: list(values)}),
        }
        if episodes[0].environment is not None:
            arguments["environments"] = [episode.environment for episode in episodes]
        taken = {name: value for name, value in arguments.items() if self._named is None or name in self._named}
        return [(episodes, partial(self.function, **taken))]

    def numbers(self, value: Any, count: int) -> list[float | None]:
        wanted = f"a list with a finite number or None for each of the {count} completion(s)"
        values = value.tolist() if hasattr(value, "tolist") else value
        if not isinstance(values, list | tuple) or len(values) != count:
            raise ValueError(wanted)
        # To TRL, NaN is the same as None.
        return [None if own is None or own != own else _finite(own, wanted) for own in values]


def in_its_form(entry: Reward, function: Callable[..., Any]) -> RewardFunction:
    """By the function's parameters. TRL passes all of them by name, and more than any function lists."""
    signature, takes_any = inspect.signature(function), _takes_any_keyword(function)
    names = set(signature.parameters)
    if names & _LISTS and (takes_any or names <= _LISTS):
        return AsInTrl(entry, function)
    try:
        signature.bind("completion", {})
    except TypeError:
        if names & _LISTS or (takes_any and "completion" not in names):
            return AsInTrl(entry, function)
        raise InputError(
            f"The reward {entry.name} takes {signature}. It must take (completion, row), which are one completion's "
            "text and its data row, or TRL's (prompts, completions, completion_ids, **columns)."
        ) from None
    return PerCompletion(entry, function)


def _takes_any_keyword(function: Callable[..., Any]) -> bool:
    return any(own.kind is own.VAR_KEYWORD for own in inspect.signature(function).parameters.values())


def _as_the_row_has_it(episode: Episode) -> tuple[Any, Any]:
    """The prompt and the completion: as text if the row's prompt is text and no tool can be run, else as messages."""
    prompt = episode.row.fields.get("prompt")
    if episode.environment is None and isinstance(prompt, str) and prompt in episode.prompt[-1]["content"]:
        return prompt, episode.messages[-1]["content"]
    return episode.prompt, episode.messages


def _finite(value: Any, wanted: str) -> float:
    try:
        number = math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number):
        raise ValueError(wanted)
    return number
