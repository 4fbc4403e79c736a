"""A model's chat template, unedited, and how to hand it what it has no place for.

Many templates silently leave out tools, tool calls, tool results or reasoning, and some refuse a system message.
Each is tried once on a small conversation. What the template would lose is written into a message's text instead.
"""

import json
from functools import cached_property
from typing import Any

from jinja2 import TemplateSyntaxError

from areno.data.messages import Message
from areno.errors import InputError

Tools = list[dict[str, Any]] | None

PROBE = "Zq7probe"
USER = {"role": "user", "content": "Hello"}
ASSISTANT = {"role": "assistant", "content": "Hi"}
CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {"x": PROBE}}}],
}
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
_TOOL = {"type": "function", "function": {"name": PROBE, "description": "f", "parameters": _PARAMETERS}}


class Template:
    def __init__(self, tokenizer: Any, options: dict[str, Any]) -> None:
        self._tokenizer = tokenizer
        self.variables = tokenizer.special_tokens_map | options

    def render(self, messages: list[Message], tools: Tools = None, *, ask: bool = False) -> str:
        """Renders in transformers' sandbox. With `ask`, the text ends with the prompt for the assistant's turn."""
        from transformers.utils.chat_template_utils import render_jinja_template

        source = self._tokenizer.get_chat_template(tools=tools)
        try:
            texts, _ = render_jinja_template(
                [messages], tools, chat_template=source, add_generation_prompt=ask, **self.variables
            )
        except TemplateSyntaxError as error:
            raise InputError(f"line {error.lineno} of the chat template is not valid Jinja: {error}") from None
        except Exception as error:  # a template is a program, and can raise anything
            raise InputError(f"the chat template refuses this conversation: {error}") from None
        return texts[0]

    def fit(self, messages: list[Message], tools: Tools) -> tuple[list[Message], Tools, set[str]]:
        """The conversation in a form that the template renders whole, and what had to be written out as text."""
        written: set[str] = set()
        if tools and not self._shows_tools:
            written.add("tool definitions")
            listing = "You may call these tools:\n" + "\n".join(_tagged("tool", tool["function"]) for tool in tools)
            system = [messages[0]["content"]] if messages[0]["role"] == "system" else []
            messages = [{"role": "system", "content": "\n\n".join([*system, listing])}, *messages[len(system) :]]
            tools = None
        if any("tool_calls" in message or message["role"] == "tool" for message in messages):
            messages = self._fit_results(self._fit_calls(messages, written), written)
        if any("reasoning_content" in message for message in messages):
            messages = [self._fit_reasoning(message, written) for message in messages]
        if any(message["role"] == "system" for message in messages) and not self._shows_system:
            written.add("system prompts")
            messages = _as_user("system", messages)
        return messages, tools, written

    def _fit_calls(self, messages: list[Message], written: set[str]) -> list[Message]:
        if self._call_form:
            return self._call_form(messages)
        written.add("tool calls")
        return [_call_as_text(message) if "tool_calls" in message else message for message in messages]

    def _fit_results(self, messages: list[Message], written: set[str]) -> list[Message]:
        if self._shows_results:
            return messages
        written.add("tool results")
        tagged = [
            m | {"content": _tagged("tool_response", m["content"])} if m["role"] == "tool" else m for m in messages
        ]
        return _as_user("tool", tagged)

    def _fit_reasoning(self, message: Message, written: set[str]) -> Message:
        message = dict(message)
        if not (reasoning := message.pop("reasoning_content", None)):
            return message
        if self._reasoning_key:
            return message | {self._reasoning_key: reasoning}
        written.add("reasoning")
        return message | {"content": f"{_tagged('think', reasoning)}\n\n{message['content']}"}

    def shows(self, messages: list[Message], tools: Tools = None) -> bool:
        """Whether `PROBE`, somewhere in the arguments, reaches the text."""
        try:
            return PROBE in self.render(messages, tools)
        except InputError:
            return False

    @cached_property
    def _shows_system(self) -> bool:
        return self.shows([{"role": "system", "content": PROBE}, USER, ASSISTANT])

    @cached_property
    def _shows_tools(self) -> bool:
        return self.shows([USER, ASSISTANT], [_TOOL])

    @cached_property
    def _call_form(self) -> Any:
        """The least change to tool calls under which the template renders them, if any does."""
        call = CALL | {"tool_calls": [{"type": "function", "function": CALL["tool_calls"][0]["function"]}]}  # type: ignore[index]
        return next((form for form in (list, _with_ids, _with_json_arguments) if self.shows(form([USER, call]))), None)

    @cached_property
    def _shows_results(self) -> bool:
        call = CALL | {"tool_calls": [{"type": "function", "function": {"name": "f", "arguments": {}}}]}
        return self.shows(self._fit_calls([USER, call, {"role": "tool", "content": PROBE}, ASSISTANT], set()))

    @cached_property
    def _reasoning_key(self) -> str | None:
        keys = ("reasoning_content", "thinking", "reasoning")
        return next((key for key in keys if self.shows([USER, ASSISTANT | {key: PROBE}])), None)


def _tagged(tag: str, value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    return f"<{tag}>\n{text}\n</{tag}>"


def _call_as_text(message: Message) -> Message:
    message = dict(message)
    calls = [_tagged("tool_call", call["function"]) for call in message.pop("tool_calls")]
    return message | {"content": "\n".join(filter(None, [message["content"], *calls]))}


def _as_user(role: str, messages: list[Message]) -> list[Message]:
    """Gives the messages of a role to the user, joined to the user's next to them so that turns still alternate."""
    result: list[Message] = []
    for before, message in zip([None, *messages], messages, strict=False):
        pair = {before["role"], message["role"]} if before else set()
        if role in pair and pair <= {role, "user"}:
            result[-1] = result[-1] | {"content": f"{result[-1]['content']}\n\n{message['content']}"}
        else:
            result.append({"role": "user", "content": message["content"]} if message["role"] == role else message)
    return result


def _with_ids(messages: list[Message]) -> list[Message]:
    """Numbers the calls that have no id, and ties each result to its call. Mistral's templates want nine characters."""
    result, waiting, count = [], [], 0
    for message in messages:
        if "tool_calls" in message:
            calls = [{"id": f"call{count + i:05}"} | call for i, call in enumerate(message["tool_calls"], 1)]
            message, waiting, count = message | {"tool_calls": calls}, [c["id"] for c in calls], count + len(calls)
        elif message["role"] == "tool" and waiting:
            message = {"tool_call_id": waiting.pop(0)} | message
        result.append(message)
    return result


def _with_json_arguments(messages: list[Message]) -> list[Message]:
    def spelt(call: dict[str, Any]) -> dict[str, Any]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False, default=str)
        return call | {"function": call["function"] | {"arguments": arguments}}

    return [m | {"tool_calls": list(map(spelt, m["tool_calls"]))} if "tool_calls" in m else m for m in messages]
