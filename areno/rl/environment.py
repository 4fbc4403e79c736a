"""A user's environment, in TRL's form: `reset(**row)`, public methods as tools, and maybe `get_reward()`."""

import copy
import inspect
import logging
import random
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from areno.data import Row
from areno.errors import InputError
from areno.recipe import schema, user_code
from areno.rl.calling import Caller, Result, call_all
from areno.rl.tool_calls import Call

log = logging.getLogger(__name__)

FAULTS = ("malformed_calls", "unknown_calls", "failed_calls", "late_calls")
"""What can go wrong with a call, as the metrics name it."""


class Reply(NamedTuple):
    """What the model is told of one call."""

    text: str
    fault: str | None = None


class Environment:
    """Each episode gets a new instance, so that none depends on those before it, and resuming changes nothing."""

    def __init__(self, settings: schema.Environment) -> None:
        self.settings, self.kind = settings, _load(settings.name)
        self.name: str = self.kind.__name__
        methods = dict(inspect.getmembers(self.kind, inspect.isfunction))
        self._callers = {
            name: Caller(method, f"{self.name}.{name}", settings)
            for name, method in (methods | {"__init__": self.kind}).items()
        }
        self._names = [name for name in methods if not name.startswith("_") and name not in ("reset", "get_reward")]
        if "reset" not in methods or not self._names:
            raise InputError(f"The environment {self.name} needs a method `reset(self, **row)`, and another as a tool.")
        self.has_reward = "get_reward" in methods
        self._warned: set[str] = set()
        (instance,) = self._required("__init__", [self.kind], [""])
        self.tools = [_definition(getattr(instance, name), f"{self.name}.{name}") for name in self._names]

    def start(self, rows: Sequence[Row], seeds: Sequence[int]) -> list[tuple[Any, str]]:
        """For each row an instance that has been reset, and what `reset` adds to the prompt.

        A row's episodes are compared with each other, so a `reset` that draws at random draws the same for them all.
        """
        places, first_seeds = [f"{row.where}: " for row in rows], dict(zip(rows[::-1], seeds[::-1], strict=True))
        makers = [partial(_seeded, first_seeds[row], self.kind) for row in rows]
        instances = self._required("__init__", makers, places)
        resets = [
            partial(_seeded, first_seeds[row], partial(own.reset, **_arguments(own.reset, row)))
            for own, row in zip(instances, rows, strict=True)
        ]
        additions = self._required("reset", resets, places)
        for addition, place in zip(additions, places, strict=True):
            if not isinstance(addition, str | None):
                raise InputError(f"{place}{self.name}.reset returned {addition!r:.60}. Return text or None.")
        return [(own, addition or "") for own, addition in zip(instances, additions, strict=True)]

    def respond(self, turns: Sequence[tuple[Any, list[Call]]]) -> list[list[Reply]]:
        """To each instance's calls. Those of one instance are made in their order, and the instances go in step."""
        replies: list[list[Reply]] = [[] for _ in turns]
        for place in range(max((len(calls) for _, calls in turns), default=0)):
            made = []
            for own, (instance, calls) in zip(replies, turns, strict=True):
                for call in calls[place : place + 1]:
                    if refusal := self._refusal(call):
                        own.append(refusal)
                    else:
                        tool = partial(getattr(instance, call.name), **copy.deepcopy(call.arguments or {}))
                        made.append((own, call.name, tool))
            results = call_all([(self._callers[name], tool) for _, name, tool in made])
            for (own, name, _), result in zip(made, results, strict=True):
                own.append(self._reply(name, result))
        return replies

    def _refusal(self, call: Call) -> Reply | None:
        if call.arguments is None:
            return Reply("Error: the tool call could not be read.", "malformed_calls")
        if call.name not in self._names:
            known = ", ".join(self._names)
            return Reply(f"Error: there is no tool {call.name!r:.80}. The tools are: {known}.", "unknown_calls")
        return None

    def _reply(self, name: str, result: Result) -> Reply:
        if not (result.error or result.timed_out):
            return Reply(str(result.value))
        late = f"gave no result within {self.settings.timeout:g} s"
        if name not in self._warned:  # the fault may as well be the tool's as the model's
            self._warned.add(name)
            problem = f"raised {user_code.describe(result.error)}" if result.error else late
            log.warning(f"the tool {name} {problem}. The model is told so, and further such calls are only counted")
        if result.error:
            return Reply(f"Error: {type(result.error).__name__}: {result.error}", "failed_calls")
        return Reply(f"Error: {name} {late}.", "late_calls")

    def _required(self, method: str, calls: Sequence[Callable[[], Any]], places: Sequence[str]) -> list[Any]:
        """The values of calls that the model has no part in. If one of those fails, the run stops."""
        results = call_all([(self._callers[method], call) for call in calls])
        for result, place in zip(results, places, strict=True):
            culprit = f"{place}{self.name}.{method}"
            if result.error:
                raise InputError(f"{culprit} raised {user_code.describe(result.error)}.") from result.error
            if result.timed_out:
                raise InputError(
                    f"{culprit} did not end within the environment's `timeout`, {self.settings.timeout:g} s."
                )
        return [result.value for result in results]


def _load(name: str) -> Any:
    """The class in `FILE.py:CLASS`. A file with one environment needs no name."""
    path, attribute = (name, "") if name.endswith(".py") else name.rpartition(":")[::2]
    if not path:
        raise InputError(f"An environment is named as FILE.py:CLASS, not as {name!r}.")
    defined = user_code.run_file(path, "environment")
    found = [key for key, value in defined.items() if inspect.isclass(value) and hasattr(value, "reset")]
    if not attribute and len(found) != 1:
        raise InputError(f"{path} has {len(found)} classes with a method `reset`. Name one, as {path}:CLASS.")
    kind = user_code.pick(defined, path, attribute or found[0], "class", inspect.isclass)
    if not inspect.isclass(kind):
        raise InputError(f"{name} is not a class. An environment is one, with a method `reset(self, **row)`.")
    return kind


def _definition(tool: Callable[..., Any], name: str) -> dict[str, Any]:
    from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

    try:
        return get_json_schema(tool)
    except (DocstringParsingException, TypeHintParsingException, NameError) as error:
        raise InputError(
            f"The tool {name} cannot be described to the model: {str(error).rstrip('.!')}. A tool needs type hints, "
            "and a docstring that lists each argument under `Args:`. A method that is no tool starts with `_`."
        ) from None


def _arguments(reset: Callable[..., Any], row: Row) -> dict[str, Any]:
    """A copy of the row's columns, or of those that `reset` names."""
    parameters = inspect.signature(reset).parameters
    takes_any = any(own.kind is own.VAR_KEYWORD for own in parameters.values())
    return copy.deepcopy({name: value for name, value in row.fields.items() if takes_any or name in parameters})


def _seeded(seed: int, call: Callable[[], Any]) -> Any:
    random.seed(seed)
    np.random.seed(seed)
    return call()
