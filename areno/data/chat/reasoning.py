"""The markers between which a model reasons, and reasoning that an answer's text spells out."""

import re
from typing import Any, NamedTuple

from areno.data.messages import Message


class Markers(NamedTuple):
    """With the white space that goes with them."""

    opening: str
    closing: str

    @property
    def tags(self) -> tuple[str, str]:
        return self.opening.strip(), self.closing.strip()


THINK = Markers("<think>\n", "\n</think>\n\n")
_MISTRAL = Markers("[THINK]", "[/THINK]")
_GEMMA = Markers("<|channel>thought\n", "\n<channel|>")

PLAIN_TAGS = {*THINK.tags, *_MISTRAL.tags}
"""These belong to what the assistant says, so they stay tokens in a message, where templates look for them."""


def markers_of(tokenizer: Any) -> Markers:
    """Those that the template spells; or else those that the tokenizer has tokens for; or else the usual ones."""
    for text in (str(tokenizer.chat_template), " ".join(tokenizer.get_added_vocab())):
        others = [Markers(f"<{name}>", f"</{name}>") for name in re.findall(r"</([\w:]*think\w*)>", text)]
        if found := next((own for own in (_GEMMA, _MISTRAL, THINK, *others) if own.tags[1] in text), None):
            return found
    return THINK


def set_apart(message: Message, markers: Markers, *, needs_opening: bool) -> Message:
    """Moves the reasoning with which an answer opens, in `<think>` tags or the model's own, to `reasoning_content`.

    Where the prompt opens the reasoning, the model's answers have its closing tag alone.
    """
    if message["role"] != "assistant" or "reasoning_content" in message:
        return message
    for opening, closing in (markers.tags, THINK.tags):
        before, closed, after = message["content"].partition(closing)
        if closed and (before.lstrip().startswith(opening) or (closing in markers.tags and not needs_opening)):
            reasoning = before.lstrip().removeprefix(opening).strip()
            return message | {"content": after.lstrip("\n")} | ({"reasoning_content": reasoning} if reasoning else {})
    return message
