"""The one conversation form: transformers' list of messages, with text for content and objects for tool arguments."""

import ast
import json
import math
import warnings
from functools import lru_cache
from typing import Any

from areno.data.images.attachments import IMAGE_PARTS, Attachment, named_in
from areno.data.readers.json import decode
from areno.data.readers.record import MAX_MESSAGES
from areno.data.readers.shapes import is_message
from areno.errors import InputError
from areno.textfile import plain_name

Message = dict[str, Any]
"""`role` and `content`; maybe `tool_calls`, `reasoning_content`, `weight`, `images`, and what else the row had."""

_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human", "prompter"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "bot", "model", "ai"], "assistant"),
    **dict.fromkeys(["tool", "observation", "function", "function_response", "tool_response", "ipython"], "tool"),
    **dict.fromkeys(["function_call", "tool_call"], "call"),
}
_KEYS = {
    "from": "role",
    "value": "content",
    "text": "content",
    "reasoning": "reasoning_content",
    "thinking": "reasoning_content",
    "function_call": "tool_calls",
    **dict.fromkeys(["train", "training", "loss"], "weight"),
}
_NOT_VARIABLES = {
    *("messages", "conversations", "tools", "chat_template"),
    *("add_generation_prompt", "continue_final_message", "return_assistant_tokens_mask"),
}
"""transformers takes these as arguments of its own."""
_plain = lru_cache(maxsize=1024)(plain_name)


def is_absent(value: Any) -> bool:
    """Columnar formats fill what a row lacks with null, and pandas with NaN."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def as_text(value: Any) -> str:
    """A value as the text to train on. An object or array is an answer in JSON."""
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):
        raise InputError("holds bytes, where text is expected.")
    if isinstance(value, bool | dict | list):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if is_absent(value) else str(value)


def unpack(value: Any) -> Any:
    """The array or object that a string spells in JSON or, as pandas writes it to CSV, in Python. Else the value."""
    if not isinstance(value, str) or not (text := value.strip()).startswith(("[", "{")):
        return value
    try:
        parsed, end = decode(text)
        return parsed if end == len(text) else value
    except json.JSONDecodeError:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # of backslashes that Python would not write
                return ast.literal_eval(text)
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return value


def is_conversation(value: Any) -> bool:
    """Whether a prompt or an answer is a list of messages, rather than JSON to be learnt as text."""
    if not isinstance(value, list) or not value or not all(map(is_message, value)):
        return False
    return any(_KEYS.get(_plain(key), _plain(key)) in ("content", "tool_calls") for key in value[0])


def as_messages(value: Any) -> list[Message]:
    """Reads a conversation in OpenAI or ShareGPT form."""
    value = unpack(value)
    if is_absent(value) or value == "":
        return []
    if not isinstance(value, list):
        raise InputError(f'expected a list like [{{"role": "user", "content": "Hi"}}], not {as_text(value)[:40]!r}.')
    if len(value) > MAX_MESSAGES:
        raise InputError(f"{len(value):,} messages are more than the limit of {MAX_MESSAGES:,} in a row.")
    messages: list[Message] = []
    for number, item in enumerate(value, 1):
        try:
            message = _message(item)
        except InputError as error:
            raise InputError(f"message {number}: {error}") from None
        if message["role"] != "call":
            messages.append(message)
        elif messages and messages[-1]["role"] == "assistant" and messages[-1].get("weight") == message.get("weight"):
            messages[-1].setdefault("tool_calls", []).extend(message["tool_calls"])  # one turn, which ShareGPT splits
        else:
            messages.append(message | {"role": "assistant"})
    return messages


def _message(item: Any) -> Message:
    if not isinstance(item, dict):
        raise InputError(f"expected an object with `role` and `content`, not {as_text(item)[:40]!r}.")
    message: Message = {}
    for key, value in item.items():
        name = _KEYS.get(_plain(key), _plain(key))
        if not is_absent(value) and message.setdefault(name, value) != value:
            raise InputError(f"its {name} is given twice. Remove {key!r}.")
    if (role := _ROLES.get(_plain(str(message.get("role"))))) is None:
        found = f"the role {message['role']!r} is not known" if "role" in message else "it has no `role`"
        raise InputError(f"{found}. Use system, user, assistant or tool.")
    if not message.get("tool_calls") and not any(_KEYS.get(_plain(key), _plain(key)) == "content" for key in item):
        raise InputError(f"it has no `content`, only {', '.join(map(repr, item))}.")

    calls = message.pop("content", None) if role == "call" else message.pop("tool_calls", None)
    if calls := unpack(calls):
        message["tool_calls"] = [_tool_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    elif role == "call":
        raise InputError("the function call is empty.")
    if (reasoning := as_text(message.pop("reasoning_content", None))).strip():
        message["reasoning_content"] = reasoning
    if "weight" in message:
        message["weight"] = _weight(message["weight"])
    text, images = _content(message.get("content"))
    if images := [Attachment(0, given) for given in as_images(message.pop("images", None))] + images:  # as Ollama's
        if role not in ("user", "tool"):
            raise InputError("it has an image, which only a user's message or a tool's result can have.")
        message["images"] = images
    return message | {"role": role, "content": text}


def _weight(value: Any) -> int:
    if str(value).strip().lower() in ("0", "0.0", "false"):
        return 0
    if str(value).strip().lower() in ("1", "1.0", "true"):
        return 1
    raise InputError(f"its weight is {value!r}. Use 1 to train on the message, and 0 not to.")


def _content(value: Any) -> tuple[str, list[Attachment]]:
    """Joins OpenAI's content parts, and notes where the images stand among them."""
    if not isinstance(value, list) or not any(isinstance(part, dict) and "type" in part for part in value):
        return as_text(value), []
    text, images = "", []
    for part in value:
        if isinstance(part, dict) and part.get("type") in IMAGE_PARTS:
            images.append(Attachment(len(text), named_in(part)))
        elif isinstance(part, dict) and part.get("text") is None:
            raise InputError(f"it has a part of type {part.get('type')!r}, and only text and images can be trained on.")
        else:
            text += as_text(part["text"] if isinstance(part, dict) else part)
    return text, images


def as_images(value: Any) -> list[Any]:
    """Those of a cell, which has one or a list of them."""
    listed = value if isinstance(value := unpack(value), list) else [value]
    return [own for own in listed if not is_absent(own) and not (isinstance(own, str) and not own.strip())]


def _tool_call(call: Any) -> dict[str, Any]:
    function = call.get("function") or call if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise InputError(f'a tool call must be like {{"name": ..., "arguments": {{...}}}}, not {as_text(call)[:60]!r}.')
    arguments = unpack(function.get("arguments") or function.get("parameters") or {})
    if not isinstance(arguments, dict):
        raise InputError(f"the arguments of {function['name']} are not a JSON object: {as_text(arguments)[:60]!r}.")
    identity = {"id": call["id"]} if call.get("id") else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": _as_json(arguments)}}


def as_tools(value: Any) -> list[dict[str, Any]] | None:
    """Tool definitions in OpenAI's form, which templates expect. None if there are none."""
    value = unpack(value)
    if is_absent(value) or not value:
        return None
    tools = [unpack(tool) for tool in (value if isinstance(value, list) else [value])]
    if not all(isinstance(tool, dict) for tool in tools):
        raise InputError(f"expected a list of JSON function definitions, not {as_text(value)[:60]!r}.")
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in _as_json(tools)]


def as_variables(value: Any) -> dict[str, Any]:
    """A row's own variables for the chat template."""
    value = unpack(value)
    if is_absent(value) or value == "":
        return {}
    if not isinstance(value, dict):
        raise InputError(f'expected an object like {{"enable_thinking": false}}, not {as_text(value)[:60]!r}.')
    if taken := _NOT_VARIABLES.intersection(value):
        raise InputError(f"`{min(taken)}` is not a variable that a row can set. Remove it.")
    return _as_json({name: item for name, item in value.items() if not is_absent(item)})


def _as_json(value: Any) -> Any:
    """Parquet also has dates and decimals, which a template cannot write as JSON."""
    if isinstance(value, dict):
        return {key: _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_json, value))
    return value if isinstance(value, str | int | float | None) else str(value)
