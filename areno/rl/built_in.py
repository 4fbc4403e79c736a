"""The rewards that a recipe names without a file."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

from areno.data import Row
from areno.data.messages import Message, as_messages, as_text, unpack
from areno.errors import InputError
from areno.recipe.schema import Reward
from areno.rl import answers
from areno.rl.episodes import Episode, Player, assistant
from areno.rl.functions import RewardFunction
from areno.rl.tool_calls import Call, compare


class Matcher(RewardFunction):
    """Holds the completion's text against a column. It passes over a row whose answer is a tool call."""

    def __call__(self, episode: Episode) -> float | None:
        if _own_calls(episode.row, self.entry):
            return None
        return answers.MATCHERS[self.entry.name](episode.text, _answer(episode.row, self.entry))

    def check(self, rows: Iterable[Row]) -> None:
        for row in rows:
            if _own_calls(row, self.entry):
                continue
            answer = _answer(row, self.entry)
            if self.entry.name == "final_number" and answers.last_number(answer) is None:
                raise InputError(
                    f"{row.where}: the reward final_number needs a number in the field {self.entry.field!r}."
                )

    def right_answer(self, row: Row) -> Message | None:
        return row.chat["answer"] if _own_calls(row, self.entry) else assistant(_answer(row, self.entry), [])


class ValidJson(RewardFunction):
    def __call__(self, episode: Episode) -> float:
        return answers.valid_json(episode.text)


class Regex(RewardFunction):
    def __init__(self, entry: Reward) -> None:
        super().__init__(entry)
        if not entry.pattern:
            raise InputError("The reward regex needs a pattern, as in {name: regex, pattern: '^[0-9]+$'}.")
        try:
            self._pattern = re.compile(entry.pattern)
        except re.error as error:
            raise InputError(f"The reward pattern {entry.pattern!r} is not a regular expression: {error}.") from None

    def __call__(self, episode: Episode) -> float:
        return self._pattern.search(episode.text) is not None


class ToolCall(RewardFunction):
    """Half for the right tool and half for its arguments. Where the row calls nothing, neither may the model."""

    def __init__(self, entry: Reward, player: Player) -> None:
        super().__init__(entry)
        if player.read is None:
            raise InputError(
                "The reward tool_call cannot read calls as this chat template writes them. "
                "Name another template as `data.chat_template`, or write a reward of your own."
            )
        self._read = player.read

    def __call__(self, episode: Episode) -> float:
        match = compare(episode.calls, self._expected(episode.row))
        return (match.named + match.exact) / (2 * match.total) if match.total else 1.0

    def check(self, rows: Iterable[Row]) -> None:
        if not sum(bool(self._expected(row)) for row in rows):
            raise InputError(
                "The reward tool_call finds no call in any row's answer, so the model would learn never to make one. "
                "End each conversation with the call to learn, or set the reward's `field` to a column of calls."
            )

    def right_answer(self, row: Row) -> Message:
        calls = self._expected(row)
        return assistant("" if calls else _answer(row, self.entry), calls)

    def _expected(self, row: Row) -> list[Call]:
        """Those of the answer's message, or of a column that has them as JSON or in the template's syntax."""
        if calls := _own_calls(row, self.entry):
            return calls
        answer = _answer(row, self.entry)
        if re.search(r"""["'](arguments|parameters)["']""", answer):
            with suppress(InputError):
                return _calls_in(*as_messages([{"role": "assistant", "content": "", "tool_calls": unpack(answer)}]))
        return self._read(answer, row.chat["tools"])


def built_in(entry: Reward, player: Player) -> RewardFunction:
    kinds: dict[str, Callable[[Reward], RewardFunction]] = dict.fromkeys(answers.MATCHERS, Matcher)
    kinds |= {"regex": Regex, "valid_json": ValidJson, "tool_call": partial(ToolCall, player=player)}
    if entry.name not in kinds:
        raise InputError(f"There is no reward {entry.name!r}. Use {', '.join(kinds)} or file.py:function.")
    return kinds[entry.name](entry)


def _answer(row: Row, entry: Reward) -> str:
    if row.fields.get(entry.field) is None:
        raise InputError(
            f"{row.where}: the reward {entry.name} needs a value in the field {entry.field!r}, and the row has "
            f"{', '.join(map(repr, row.fields))}. Set the reward's `field` to the one with the answer."
        )
    return as_text(row.fields[entry.field])


def _own_calls(row: Row, entry: Reward) -> list[Call]:
    """Those of the message that answers the row, unless the reward reads another column."""
    return _calls_in(row.chat["answer"] or {}) if entry.field == "answer" else []


def _calls_in(message: Message) -> list[Call]:
    return [Call(**call["function"]) for call in message.get("tool_calls", ())]
