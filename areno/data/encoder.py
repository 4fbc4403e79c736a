"""The one encoder: conversations, documents and generation prompts to token ids, with a loss mask."""

import hashlib
import json
import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from areno.data.control import ControlTokens
from areno.data.messages import Message
from areno.data.rows import TokenSequence
from areno.data.template import ASSISTANT, PROBE, USER, Template, Tools
from areno.data.tokenizer import adds_bos
from areno.data.turns import Turns
from areno.errors import InputError

# These belong to what the assistant says, and templates look for them in its messages.
_REASONING_TAGS = {"<think>", "</think>", "[THINK]", "[/THINK]"}

Span = tuple[int, int]


@dataclass
class Text:
    """What is to be tokenized, with the parts of it that are trained."""

    text: str
    find_spans: Callable[[], list[Span]] = list
    """Renders the conversation again for each turn, so it is put off until the row is known to be kept."""
    notes: set[str] = field(default_factory=set)
    """What the user should know of how the text came about."""
    is_document: bool = False

    def __post_init__(self) -> None:
        try:
            self.text.encode()
        except UnicodeEncodeError as error:
            half = ascii(self.text[error.start])
            raise InputError(f"the text holds {half}, which is half of a character. Complete or remove it.") from None


class Encoder:
    """Ids equal those of `tokenizer.apply_chat_template`, except that a message can never spell a control token."""

    def __init__(self, tokenizer: Any, template_options: dict[str, Any] | None = None) -> None:
        self.tokenizer, self.vocabulary_size = tokenizer, len(tokenizer)
        self._template = Template(tokenizer, template_options or {})
        frame = self._template.render([USER, ASSISTANT | {"content": PROBE}, USER], ask=True)
        if PROBE not in frame or USER["content"] not in frame:
            raise InputError("the chat template leaves out the messages' text. Name another as `data.chat_template`.")
        backend = tokenizer.backend_tokenizer
        control = {
            token_id: token
            for token_id, token in backend.get_added_tokens_decoder().items()
            if token.content not in _REASONING_TAGS and (token.special or _marks_turns(token.content, frame))
        }
        self._control = ControlTokens(backend, control)
        self._turns = Turns(self._template, self._control.pattern, tokenizer.eos_token)
        self._bos, self._eos = [tokenizer.bos_token_id] if adds_bos(tokenizer) else [], tokenizer.eos_token

        stops = [*self._turns.stops, self._eos]
        self.stop_ids: list[int] = list(dict.fromkeys(tokenizer.convert_tokens_to_ids(stops)))
        """The tokens at which generation ends."""
        self.pad_id: int = self.stop_ids[0] if tokenizer.pad_token_id is None else tokenizer.pad_token_id

    @cached_property
    def fingerprint(self) -> str:
        """A hash of all that decides the ids of a text."""
        self._control.reset()
        parts = [self.tokenizer.backend_tokenizer.to_str(), self.tokenizer.chat_template, self._template.variables]
        return hashlib.sha256(json.dumps([*parts, self._bos], sort_keys=True, default=str).encode()).hexdigest()

    def prompt(self, messages: list[Message], tools: Tools = None) -> list[int]:
        """The ids from which the model generates the assistant's next turn."""
        return self.encode([self.render_prompt(messages, tools)])[0].ids.tolist()

    def render_prompt(self, messages: list[Message], tools: Tools = None) -> Text:
        messages, tools, notes = self._fit(messages, tools)
        return Text(self._template.render(messages, tools, ask=True), notes=notes)

    def render_conversation(
        self, messages: list[Message], tools: Tools = None, *, train_on: str = "assistant", context: int = 0
    ) -> Text:
        """The first `context` messages are a prompt, whose assistant turns are not trained."""
        answers = sum(message["role"] == "assistant" for message in messages[:context])
        messages, tools, notes = self._fit(messages, tools)
        text = self._template.render(messages, tools)
        turns = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
        # A greeting that opens the conversation answers nothing, and no prompt leads to it.
        turns = [at for at in turns[0 if train_on == "all" else answers :] if at > 0]
        muted = [at for at in turns if messages[at].get("weight") == 0]
        turns = [at for at in turns if at not in muted and _says_something(messages[at])]
        turns = turns[-1:] if train_on == "last" else turns
        ends_with_answer = turns[-1:] == [len(messages) - 1]
        if ends_with_answer and _loses_reasoning(messages[-1], text):
            notes.add("reasoning of the last turn left out by the chat template")
        # Without a token at its end, the model would never learn to stop.
        whole = text + self._eos if ends_with_answer and not self._turns.ends_last_turn else text

        def find_spans() -> list[Span]:
            spans = [self._turns.span(text, messages, tools, at) for at in (muted if train_on == "all" else turns)]
            if train_on == "all":
                borders = [0, *(border for span in spans for border in span), len(whole)]
                return list(zip(borders[::2], borders[1::2], strict=True))
            return spans if whole == text else [*spans[:-1], (spans[-1][0], len(whole))]

        return Text(whole, find_spans, notes)

    def render_document(self, text: str) -> Text:
        """Plain text, trained whole. It may be a chat rendered beforehand, so its special tokens count as such."""
        notes = {"special tokens in plain text, kept as tokens"} if self._control.pattern.search(text) else set()
        return Text(text, notes=notes, is_document=True)

    def encode(self, texts: Sequence[Text], longest: float = math.inf) -> list[TokenSequence]:
        """Tokenizes in one batch. A token is trained if any of its characters is.

        A conversation of more than `longest` tokens gets no mask: pass it only to drop such rows.
        """
        sequences = []
        for text, (ids, encoding) in zip(texts, self._control.tokenize([text.text for text in texts]), strict=True):
            if text.is_document:
                ids = self._enclose(ids, text.text)
            trained = np.full(len(ids), text.is_document)
            for start, end in text.find_spans() if len(ids) <= longest else ():
                trained[_tokens_between(encoding, start, end)] = True
            sequences.append(TokenSequence(np.array(ids, dtype=np.int32), trained))
        return sequences

    def _enclose(self, ids: list[int], text: str) -> list[int]:
        """A document's ids with one beginning-of-text token, if the model uses it, and one end-of-text token."""
        opening = [] if ids[:1] == self._bos else self._bos
        closing = [] if text.rstrip().endswith(self._eos) else [self.tokenizer.eos_token_id]
        return opening + ids + closing

    def _fit(self, messages: list[Message], tools: Tools) -> tuple[list[Message], Tools, set[str]]:
        fitted, tools, written = self._template.fit(messages, tools)
        notes = {
            f"{what} written into the messages' text, for want of a place in the chat template" for what in written
        }
        hidden = self._control.hide([fitted, tools])
        if hidden != [fitted, tools]:
            notes.add("special tokens spelt in a message, kept as text")
        return hidden[0], hidden[1], notes


def _marks_turns(token: str, frame: str) -> bool:
    """Some tokenizers, such as DeepSeek's, do not flag their role tokens as special."""
    return token in frame and token.startswith(("<", "["))


def _says_something(message: Message) -> bool:
    return bool(message["content"].strip() or message.get("tool_calls"))


def _loses_reasoning(message: Message, text: str) -> bool:
    reasoning, closed, _ = message["content"].partition("</think>")
    return bool(closed) and reasoning.rpartition("<think>")[2].strip() not in text


def _tokens_between(encoding: Any, start: int, end: int) -> slice:
    tokens = range(len(encoding))
    # Some tokenizers trim spaces from their offsets, which leaves a token of spaces empty, at its own end.
    first = bisect_right(tokens, start, key=lambda token: encoding.token_to_chars(token)[1]) if start else 0
    return slice(first, bisect_left(tokens, (end, end + 1), key=encoding.token_to_chars))
