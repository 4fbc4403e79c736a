"""The Jinja that areno puts before a chat template, which itself stays as it is.

A preamble sets defaults for the template's variables, and runs some of the steps in preamble.jinja. Each step rewrites
`messages` or `tools`, and leaves alone a conversation without what it is named for. Training renders with the same
steps that are saved with the result, so a server that gets the same messages gives the model the same ids.

The steps keep to the Jinja that llama.cpp also runs, which has no `dict()` to copy a message with.
"""

import json
import re
from functools import lru_cache
from pathlib import Path
from typing import Any

from areno.data.chat.reasoning import Markers

_, *_sections = re.split(r"\{#- (.+) -#\}\n", Path(__file__).with_suffix(".jinja").read_text(encoding="utf-8"))
_STEPS = dict(zip(_sections[::2], _sections[1::2], strict=True))

WRITTEN_AS_TEXT = ("tool definitions", "tool calls", "tool results", "reasoning", "system prompts")
"""The steps that write what they are named for into a message's text. The others only change its form."""

_OPENING = "{#- Added by areno, so that the model is prompted as it was trained. -#}\n"
# Jinja drops the newline after this comment, and the template starts on a line of its own as it did before.
_CLOSING = "{#- The original template follows. #}\n"


def preamble(steps: frozenset[str], markers: Markers, defaults: dict[str, Any]) -> str:
    """Empty, if there is nothing to do."""
    settings = "".join(
        f"{{%- if {name} is not defined or {name} is none %}}{{%- set {name} = {_literal(value)} %}}{{%- endif %}}\n"
        for name, value in defaults.items()
    )
    return _OPENING + settings + _code(steps, markers) + _CLOSING if steps or defaults else ""


@lru_cache(maxsize=256)
def _code(steps: frozenset[str], markers: Markers) -> str:
    wanted = steps | {"text"} if steps.intersection(WRITTEN_AS_TEXT) else steps
    code = "".join(code for name, code in _STEPS.items() if name in wanted)
    return code.replace("OPENING", _literal(markers.opening)).replace("CLOSING", _literal(markers.closing))


def _literal(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list):
        return "[" + ", ".join(map(_literal, value)) + "]"
    return "none" if value is None else json.dumps(value, ensure_ascii=False, default=str)
