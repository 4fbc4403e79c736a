"""An assistant's turn as the model meets it at inference: the prompt for it, and what the model writes after that.

The prompt is always the template's own, for the messages before the turn. The answer is what the template renders after
that prompt when the turn is the last message. Some templates do not go on from their own prompt there: they drop the
reasoning, lack a block that the prompt has, or move the system prompt. Then the answer is put together from its parts.
"""

import re
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple

from areno.data.chat.reasoning import Markers
from areno.data.chat.template import ANSWER, ASSISTANT, PROBE, RESULT, USER, Setting, Template, call
from areno.data.control import any_of
from areno.data.messages import Message


class Answer(NamedTuple):
    text: str
    """Ends in a token that stops generation."""
    rest: str
    """What the template writes after that token, where the conversation ends there."""
    notes: set[str]


class Turns:
    def __init__(self, template: Template, control: re.Pattern[str], eos: str) -> None:
        self._template, self._control, self._eos = template, control, eos

        def after_probe(*messages: Message, setting: Setting = template.plain) -> str:
            return template.render([USER, *messages], setting).partition(PROBE)[2].partition(USER["content"])[0]

        final = self._first_closer(after_probe(ANSWER))
        # With no end-of-turn token, as in GLM, the token that opens the next message is where the model stops.
        self._after_answer = self._after_call = final or self._first_closer(after_probe(ANSWER, USER, ASSISTANT)) or eos
        if template.shows([USER, call(PROBE)], template.tool_use):
            ending = after_probe(call(PROBE), setting=template.tool_use)
            if final and final not in ending:
                self._after_call = [final, *control.findall(ending)][-1]
            elif not final and template.shows([USER, call("x"), RESULT], template.tool_use):
                answered = after_probe(call(PROBE), RESULT, setting=template.tool_use).partition(PROBE)[0]
                self._after_call = self._first_closer(answered.removeprefix(ending)) or eos
        self.stops = list(dict.fromkeys([self._after_answer, self._after_call, eos]))
        """The tokens after which the model has to wait."""
        self._closer = any_of([self._after_answer, self._after_call]) if final else any_of([])

    def _first_closer(self, text: str) -> str | None:
        """The first control token; or the end-of-text token, if it directly follows that one."""
        if not (match := self._control.search(text)):
            return None
        return self._eos if text.startswith(self._eos, match.end()) else match[0]

    def answer(self, prompt: str, messages: list[Message], setting: Setting, *, is_last: bool) -> Answer:
        """The last of the messages, as the model writes it after `prompt`, which is that of the others."""
        template = self._template
        is_off = setting.variables.get(template.switch or "") is False
        apart = template.with_reasoning_apart(messages[-1])
        bare = {key: value for key, value in apart.items() if key != "reasoning_content"}
        given = bare if is_off else apart if template.has_reasoning_field else messages[-1]
        reasoning = "" if is_off else apart.get("reasoning_content", "")

        text = _after(template.render([*messages[:-1], given], setting), prompt)
        if text is None or reasoning.strip() not in text:
            text = self._out_of_context(prompt, given, bare, reasoning, setting)
        notes = _losses(apart, text)

        if ends := list(self._closer.finditer(text)):
            return Answer(text[: ends[-1].end()], text[ends[-1].end() :], notes)
        stop = self._eos if is_last else self._after_call if "tool_calls" in bare else self._after_answer
        return Answer(text + stop, "", notes)

    def _out_of_context(self, prompt: str, given: Message, bare: Message, reasoning: str, setting: Setting) -> str:
        """From how the template renders the message as the answer to a first question. `bare` has no reasoning."""

        def rendered(*answer: Message) -> str:
            return self._template.render([USER, *answer], setting, ask=not answer).rpartition(USER["content"])[2]

        lead = rendered()
        if prompt.endswith(lead) and (text := _after(rendered(given), lead)) is not None and reasoning.strip() in text:
            return text

        opening, closing = self._template.markers.tags
        whole = rendered(bare)
        body = whole[_shared_length(lead.partition(opening)[0], rendered(ANSWER), whole) :]  # without the role's header
        body = re.sub(rf"\A\s*({re.escape(opening)})?\s*{re.escape(closing)}\s*", "", body)  # an empty block
        markers = self._spaced_markers(setting)
        if prompt.rstrip().endswith(opening):
            return reasoning + markers.closing + body
        if reasoning and not prompt.rstrip().endswith(closing):
            return markers.opening + reasoning + markers.closing + body
        return body

    def _spaced_markers(self, setting: Setting) -> Markers:
        """With the white space that the template puts around reasoning, if it renders any."""
        markers = self._template.markers
        thought = [USER, ASSISTANT | {"reasoning_content": PROBE}]
        text = self._template.render(
            thought, replace(setting, steps=self._template.setting_for(thought, None, {}).steps)
        )
        opening, closing = map(re.escape, markers.tags)
        found = re.search(rf"({opening}\s*){PROBE}(\s*{closing}\s*)", text)
        return Markers(*found.groups()) if found else markers


def _after(text: str, start: str) -> str | None:
    return text[len(start) :] if text.startswith(start) else None


def _shared_length(*texts: str) -> int:
    return sum(1 for _ in takewhile(lambda letters: len(set(letters)) == 1, zip(*texts, strict=False)))


def _losses(message: Message, text: str) -> set[str]:
    """What the user should know of a message that `text` does not hold whole."""
    names = [made["function"]["name"] for made in message.get("tool_calls", ())]
    lost = {
        "reasoning left out, because the prompt asks for none": message.get("reasoning_content", "").strip()
        not in text,
        "the text beside a tool call left out by the chat template": names and message["content"].strip() not in text,
        "tool calls left out by the chat template": any(text.count(name) < names.count(name) for name in names),
    }
    return {note for note, happened in lost.items() if happened}
