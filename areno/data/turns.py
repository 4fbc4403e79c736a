"""Finding the assistant's turns in a rendered conversation, for any template and without editing it.

A turn is what the model would generate: it starts where the prompt for it ends, and stops after its end-of-turn
token. Prefixes alone cannot locate it, because templates rewrite history: they drop earlier reasoning, or move the
tools to the last question. So a message is located by changing it, and seeing where the rendered text first differs.
"""

import re
from bisect import bisect_left

from areno.data.control import any_of
from areno.data.messages import Message
from areno.data.template import ASSISTANT, CALL, PROBE, USER, Template, Tools
from areno.errors import InputError

_MARK = "\u2e3b"
# Qwen tells a tool's result from a question by the tags around a user's message, so a mark goes inside them.
_OPENING, _CLOSING = re.compile(r"(<\w+>)?"), re.compile(r"</\w+>\Z")


class Turns:
    def __init__(self, template: Template, control: re.Pattern[str], eos: str) -> None:
        self._template, self._control, self._eos = template, control, eos
        answer = ASSISTANT | {"content": PROBE}
        last = template.render([USER, answer]).partition(PROBE)[2]
        earlier = template.render([USER, answer, USER, ASSISTANT]).partition(PROBE)[2].partition(USER["content"])[0]
        final, between = self._first_closer(last), self._first_closer(earlier)
        self.ends_last_turn = final is not None
        # Where the two differ, as in gpt-oss, the token between turns also stands inside one.
        self.stops = [stop for stop in [final or between] if stop]
        """The tokens after which the model has to wait."""
        if template.shows([USER, CALL]):
            after_call = control.findall(template.render([USER, CALL]).rpartition(PROBE)[2])
            if final not in after_call:
                self.stops += after_call[-1:]
        self._closer = any_of(filter(None, [*self.stops, between]))

    def _first_closer(self, text: str) -> str | None:
        """The first control token; or the end-of-text token, if it directly follows that one."""
        if not (match := self._control.search(text)):
            return None
        return self._eos if text.startswith(self._eos, match.end()) else match[0]

    def span(self, text: str, messages: list[Message], tools: Tools, turn: int) -> tuple[int, int]:
        """Where `messages[turn]`, an assistant's turn after at least one other message, lies in their `text`."""
        start = self._start(text, messages, tools, turn)
        limit = len(text)
        for following in range(turn + 1, len(messages)):
            at_end = messages[following]["role"] == "assistant"  # whose start may be reasoning that is dropped
            if start <= (place := self._locate(text, messages, tools, following, at_end=at_end)) < len(text):
                limit = place
                break
        # With no end-of-turn token, the token that opens the next message is where the model stops.
        ends = list(self._closer.finditer(text, start, limit)) or list(self._control.finditer(text, start, limit))
        return start, ends[-1].end() if ends else limit

    def _start(self, text: str, messages: list[Message], tools: Tools, turn: int) -> int:
        prompt = self._template.render(messages[:turn], tools, ask=True)
        if text.startswith(prompt):
            return len(prompt)
        for previous in reversed(range(turn)):
            if (place := self._locate(text, messages, tools, previous, at_end=True)) < len(text):
                lead = prompt[self._locate(prompt, messages[:turn], tools, previous, at_end=True, ask=True) :]
                shared = _shared_length(lead, text[place : place + len(lead)])
                # The prompt may go on with a `<think>` that this turn lacks. A part of a tag is no part of the prompt.
                while 0 < shared < len(lead) and lead[shared - 1] not in ">]: \n":
                    shared -= 1
                return place + shared
        raise InputError(f"the chat template shows none of the messages before message {turn + 1}.")

    def _locate(
        self, text: str, messages: list[Message], tools: Tools, index: int, *, at_end: bool, ask: bool = False
    ) -> int:
        """Where in `text` a message's content starts or ends; the text's length if the template leaves it out."""
        content = messages[index]["content"].rstrip()
        at = len(_CLOSING.sub("", content)) if at_end else _OPENING.match(content).end()  # type: ignore[union-attr]
        if messages[index]["role"] != "user":
            at = len(content) if at_end else 0
        marked = messages[index] | {"content": content[:at] + _MARK + messages[index]["content"][at:]}
        other = self._template.render([*messages[:index], marked, *messages[index + 1 :]], tools, ask=ask)
        return _shared_length(text, other)


def _shared_length(one: str, other: str) -> int:
    """The length of their common beginning."""
    return bisect_left(range(1, len(one) + 1), True, key=lambda length: not other.startswith(one[:length]))
