"""A model's chat template, and what it turns out to do when it is tried on small conversations.

Many templates silently leave out tools, tool calls, tool results or reasoning, and some refuse a system message.
For each of those there is a step of the preamble, which hands the template the same thing in a form that it renders.
"""

import datetime
import json
import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from jinja2 import TemplateSyntaxError

from areno.data.chat.preamble import preamble
from areno.data.chat.reasoning import PLAIN_TAGS, markers_of, set_apart
from areno.data.images.attachments import as_parts, attachments, expanded
from areno.data.messages import Message
from areno.errors import InputError

Tools = list[dict[str, Any]] | None

PROBE = "Zq7probe"
USER = {"role": "user", "content": "Zq7question"}
ASSISTANT = {"role": "assistant", "content": "Hi"}
ANSWER = {"role": "assistant", "content": PROBE}
RESULT = {"role": "tool", "content": PROBE}
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}

_SWITCHES = ("enable_thinking", "thinking")
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")


def call(argument: str) -> Message:
    function = {"name": "f", "arguments": {"x": argument}}
    return {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": function}]}


def _tool(name: str) -> Tools:
    return [{"type": "function", "function": {"name": name, "description": "f", "parameters": _PARAMETERS}}]


@dataclass(frozen=True)
class Setting:
    """All that a conversation is rendered with, besides its messages."""

    steps: frozenset[str]
    tools: Tools = None
    variables: dict[str, Any] = field(default_factory=dict)

    def plus(self, *steps: str) -> "Setting":
        return replace(self, steps=self.steps.union(steps))


class Template:
    def __init__(self, tokenizer: Any, options: dict[str, Any], date: datetime.date) -> None:
        self._tokenizer, self.options, self.markers = tokenizer, options, markers_of(tokenizer)
        self._special_tokens = tokenizer.special_tokens_map
        self.date = date if _TODAY.search(tokenizer.get_chat_template()) else None
        """The day that the template takes for today, if it writes one into the prompt."""
        self._sources: dict[tuple[bool, frozenset[str]], str] = {}

        self.plain = Setting(frozenset())
        """For a conversation of questions and answers alone."""
        if not self.shows([USER, ANSWER], self.plain) and self.shows([USER, ANSWER], self.plain.plus("parts")):
            self.plain = self.plain.plus("parts")
        self.frame = self.render([USER, ANSWER, USER], self.plain, ask=True)
        if PROBE not in self.frame or USER["content"] not in self.frame:
            raise InputError("the chat template leaves out the messages' text. Name another as `data.chat_template`.")

    def render(self, messages: list[Message], setting: Setting, *, ask: bool = False) -> str:
        """Renders in transformers' sandbox. With `ask`, the text ends with the prompt for the assistant's turn."""
        from transformers.utils.chat_template_utils import render_jinja_template

        source, variables = self._source(setting), self._special_tokens | self.options | setting.variables
        if shown := attachments(messages):
            messages = list(map(as_parts, messages))
        try:
            texts, _ = render_jinja_template(
                [messages], setting.tools, chat_template=source, add_generation_prompt=ask, **variables
            )
        except TemplateSyntaxError as error:
            raise InputError(f"line {error.lineno} of the chat template is not valid Jinja: {error}") from None
        except Exception as error:  # a template is a program, and can raise anything
            raise InputError(f"the chat template refuses this conversation: {error}") from None
        return expanded(texts[0], shown) if shown else texts[0]

    def _source(self, setting: Setting) -> str:
        if (key := (bool(setting.tools), setting.steps)) not in self._sources:
            source = self._tokenizer.get_chat_template(tools=setting.tools)
            if date := self.date:
                source = _TODAY.sub(lambda match: json.dumps(date.strftime(match[2]), ensure_ascii=False), source)
            self._sources[key] = preamble(setting.steps, self.markers, {}) + source
        return self._sources[key]

    def shows(self, messages: list[Message], setting: Setting) -> bool:
        """Whether `PROBE`, somewhere in the arguments, reaches the text."""
        try:
            return PROBE in self.render(messages, setting)
        except InputError:
            return False

    def setting_for(self, messages: list[Message], tools: Tools, variables: dict[str, Any]) -> Setting:
        """With the steps under which the template renders all of this conversation."""
        steps: list[str] = []
        roles = {message["role"] for message in messages}
        if tools and not self._shows_tools:
            steps.append("tool definitions")
            roles.add("system")
        if "tool" in roles or any("tool_calls" in message for message in messages):
            steps += [step for step in self._call_steps if step != "call ids" or any(map(_lacks_ids, messages))]
        if any("reasoning_content" in message for message in messages):
            steps += self._reasoning_steps
        if "system" in roles and not self._shows_system:
            steps.append("system prompts")
        return Setting(self.plain.steps.union(steps), tools, variables)

    @cached_property
    def switch(self) -> str | None:
        """The variable that turns thinking on and off."""
        return next((name for name in _SWITCHES if self._ask({name: True}) != self._ask({name: False})), None)

    @cached_property
    def thinks_by_default(self) -> bool | None:
        """Without the recipe's options. None if there is no switch, or if its default is a third mode."""
        if not self.switch:
            return None
        default = Template(self._tokenizer, {}, self.date or datetime.date.min)
        return next((mode for mode in (True, False) if default._ask({self.switch: mode}) == default._ask({})), None)

    def _ask(self, variables: dict[str, Any]) -> str:
        return self.render([USER], replace(self.plain, variables=variables), ask=True)

    def with_reasoning_apart(self, message: Message) -> Message:
        return set_apart(message, self.markers, needs_opening=not self._spells_markers)

    def as_history(self, message: Message) -> Message:
        """Reasoning stays in an answer's text if it is in the model's markers, and the template expects it there."""
        stays = self.markers.tags[1] in message["content"] and self._takes_inline_reasoning
        return message if stays else self.with_reasoning_apart(message)

    @cached_property
    def _spells_markers(self) -> bool:
        return self.markers.tags[1] in self._source(self.plain)

    @cached_property
    def has_reasoning_field(self) -> bool:
        """Whether the template reads reasoning from beside a message's text."""
        return self._shows_reasoning("reasoning_content") or self._shows_reasoning("thinking", "reasoning")

    @cached_property
    def _takes_inline_reasoning(self) -> bool:
        return self.markers.tags[1] in PLAIN_TAGS and not (self.has_reasoning_field and self._keeps_inline_reasoning)

    @cached_property
    def _keeps_inline_reasoning(self) -> bool:
        """In an earlier answer."""
        answer = ASSISTANT | {"content": self.markers.opening + PROBE + self.markers.closing + ASSISTANT["content"]}
        return self.shows([USER, answer, USER, ASSISTANT], self.plain)

    @cached_property
    def _reasoning_steps(self) -> list[str]:
        if self.has_reasoning_field:
            return [] if self._shows_reasoning("reasoning_content") else ["reasoning keys"]
        # A template that drops earlier reasoning needs no step, since an answer is written apart from its prompt.
        return ["reasoning"] if self._keeps_inline_reasoning else []

    def _shows_reasoning(self, *keys: str) -> bool:
        """Some templates show it only while thinking is on, or only before a tool call."""
        setting = replace(self.plain, variables={self.switch: True} if self.switch else {})
        return any(self.shows([USER, turn | dict.fromkeys(keys, PROBE)], setting) for turn in (ASSISTANT, call("x")))

    @cached_property
    def _shows_system(self) -> bool:
        return self.shows([{"role": "system", "content": PROBE}, USER, ASSISTANT], self.plain)

    @cached_property
    def _shows_tools(self) -> bool:
        return self.shows([USER, ASSISTANT], replace(self.plain, tools=_tool(PROBE)))

    @cached_property
    def _call_steps(self) -> list[str]:
        """The least change to tool calls and their results under which the template renders them."""
        setting = replace(self.plain, tools=_tool("f") if self._shows_tools else None)
        forms: list[list[str]] = [[], ["call ids"], ["arguments as JSON"]]
        steps = next((form for form in forms if self.shows([USER, call(PROBE)], setting.plus(*form))), ["tool calls"])
        shows_results = self.shows([USER, call("x"), RESULT, ASSISTANT], setting.plus(*steps))
        return steps if shows_results else [*steps, "tool results"]

    @cached_property
    def tool_use(self) -> Setting:
        """For trying the template on `call` and `RESULT`."""
        return self.setting_for([USER, call("x"), RESULT], _tool("f"), {})


def _lacks_ids(message: Message) -> bool:
    is_untied = message["role"] == "tool" and "tool_call_id" not in message
    return is_untied or any("id" not in made for made in message.get("tool_calls", ()))
