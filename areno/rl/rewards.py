"""A recipe's rewards, loaded: what they make of a step's episodes, and of the data's own answers."""

import inspect
import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from areno.data import Row
from areno.errors import InputError
from areno.recipe import user_code
from areno.recipe.from_python import FUNCTION, GivenReward
from areno.recipe.schema import Reward
from areno.rl.built_in import built_in
from areno.rl.calling import Caller, Result, call_all
from areno.rl.episodes import Episode, Player, assistant
from areno.rl.functions import OfEnvironment, RewardFunction, Step, in_its_form

log = logging.getLogger(__name__)

ROWS_TRIED = 20
"""By `areno check`, in search of one that a reward does not pass over."""


@dataclass
class Earned:
    """What the rewards made of one episode."""

    values: dict[str, float] = field(default_factory=dict)
    """Of each reward that gave one, before weighting, by its short name."""
    total: float | None = None
    """Their weighted sum. None if there is none, or if a reward ran out of time."""
    timed_out: bool = False


class Rewards:
    def __init__(self, settings: Iterable[Reward], player: Player) -> None:
        self._player = player
        self._functions: dict[str, RewardFunction] = {}
        files: dict[str, dict[str, Any]] = {}
        for position, entry in enumerate(settings, 1):
            label = entry.name.rpartition(":")[2]
            self._functions[f"{label}_{position}" if label in self._functions else label] = _load(entry, player, files)
        if (environment := player.environment) and environment.has_reward:
            self._functions[environment.name] = OfEnvironment(environment)
        elif environment and not self._functions:
            raise InputError(
                f"Nothing rewards an episode. Give {environment.name} a `get_reward`, or set `grpo.rewards`."
            )
        self._callers = {
            label: Caller(own.function, f"the reward {label}", own.entry) for label, own in self._functions.items()
        }

    def check(self, *parts: Iterable[Row]) -> None:
        """Raises if a reward cannot work on these rows. It calls no function of the user's."""
        for function in self._functions.values():
            function.check(row for part in parts for row in part)

    def __call__(self, episodes: Sequence[Episode], step: Step | None = None) -> list[Earned]:
        return self._score(episodes, self._functions, step or Step())

    def review(self, rows: Iterable[Row]) -> Iterator[str]:
        """Calls each reward on a row's own answer, and says what that earns. Warns if it earns nothing."""
        rows = list(islice(rows, ROWS_TRIED))
        for label, function in self._functions.items():
            for row in rows:
                answer = function.right_answer(row)
                episode = self._player.as_if_answered(row, answer or assistant("I do not know.", []))
                (earned,) = self._score([episode], [label], Step(total=1))
                if earned.values:
                    break
            value, text = earned.values.get(label), f"{episode.text!r:.80}"
            shown = (
                f"the answer of {row.where}, {text}"
                if answer
                else f"{text}, on {row.where}, for want of a right answer"
            )
            yield f"the reward {label} gives {'no value' if value is None else format(value, 'g')} for {shown}"
            if answer and not value and function.entry.weight > 0:
                remedy = "The reward `tool_call` scores calls" if episode.calls else "Is that what it is meant to do?"
                log.warning(f"the right answer earns nothing from the reward {label} ({row.where}). {remedy}")

    def _score(self, episodes: Sequence[Episode], labels: Iterable[str], step: Step) -> list[Earned]:
        calls = [(label, *call) for label in labels for call in self._functions[label].calls(episodes, step)]
        results = call_all([(self._callers[label], call) for label, _, call in calls])
        earned = {episode: Earned() for episode in episodes}
        late: dict[str, list[Episode]] = {}
        for (label, scored, _), result in zip(calls, results, strict=True):
            if result.timed_out:
                late.setdefault(label, []).extend(scored)
                continue
            for episode, number in zip(scored, _numbers(self._functions[label], scored, result), strict=True):
                earned[episode].values |= {} if number is None else {label: number}
        for label, missed in late.items():
            _tell_of_delay(self._functions[label].entry, missed, len(episodes))
            for episode in missed:
                earned[episode].timed_out = True
        for own in earned.values():
            if own.values and not own.timed_out:
                own.total = math.fsum(self._functions[name].entry.weight * value for name, value in own.values.items())
        return list(earned.values())


def _numbers(function: RewardFunction, scored: Sequence[Episode], result: Result) -> list[float | None]:
    first, name = scored[0], function.entry.name
    which = "the completion" if len(scored) == 1 else f"{len(scored)} completions, of which the first is"
    culprit, on = f"{first.row.where}: the reward {name}", f"on {which} {first.text!r}"
    if result.error:
        raise InputError(f"{culprit} raised {user_code.describe(result.error)} {on}.") from result.error
    try:
        return function.numbers(result.value, len(scored))
    except ValueError as wanted:
        raise InputError(f"{culprit} returned {result.value!r:.200} {on}. Return {wanted}.") from None


def _tell_of_delay(entry: Reward, missed: list[Episode], count: int) -> None:
    """One completion can send a reward into a loop. If all of them do, it is the reward that is at fault."""
    problem = f"{missed[0].row.where}: the reward {entry.name} gave no result within its `timeout`, {entry.timeout:g} s"
    if len(missed) == count:
        raise InputError(f"{problem}, for any completion. Mend it, or raise that limit.")
    log.warning(f"{problem}, for {len(missed)} completion(s), which are left out. One was {missed[0].text!r:.200}")


def _load(entry: Reward, player: Player, files: dict[str, dict[str, Any]]) -> RewardFunction:
    """`files` holds the globals of the files already run, so that each runs once."""
    if isinstance(entry, GivenReward):
        return in_its_form(entry, entry.function)
    path, _, attribute = entry.name.rpartition(":")
    if entry.name.startswith(FUNCTION):
        raise InputError(f"The reward {attribute} is a function from Python. Pass it to `areno.train` in `rewards`.")
    if not path:
        return built_in(entry, player)
    if path not in files:
        files[path] = user_code.run_file(path, "reward")
    return in_its_form(entry, user_code.pick(files[path], path, attribute, "function", inspect.isfunction))
