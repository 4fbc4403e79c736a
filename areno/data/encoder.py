"""The one encoder: conversations, documents and generation prompts to token ids, with a loss mask."""

import datetime
import hashlib
import json
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from areno.data.chat.preamble import WRITTEN_AS_TEXT
from areno.data.chat.reasoning import PLAIN_TAGS
from areno.data.chat.template import Setting, Template, Tools
from areno.data.chat.turns import Turns
from areno.data.control import ControlTokens, any_of, check_characters
from areno.data.images.attachments import attachments
from areno.data.images.image import Image, placed
from areno.data.messages import Message
from areno.data.pieces import WINDOW, Ids, Pieces, starts_with
from areno.data.rows import TokenSequence
from areno.data.tokenizer import adds_bos
from areno.errors import InputError

CORRECTED = (
    "given other tokens than in areno 0.1.0, which trained some answers after a prompt that inference never gives"
)


class Turn(NamedTuple):
    """A prompt, and what follows it."""

    prompt: str
    answer: str = ""
    trained: bool = True
    """Whether the answer is."""
    thinking: bool | None = None
    """The mode that the prompt asks for, if the template has two."""
    before_question: str | None = None
    """If prompts are trained too: a text that parts from `prompt` where the messages since the last answer begin."""
    is_end: bool = False
    """This is only the template's close of the conversation, which is no sequence of its own."""


@dataclass
class Text:
    """What is to be tokenized."""

    turns: Iterator[Turn]
    """Each renders the conversation up to it, so those after the first few are made only while the row still fits."""
    notes: set[str] = field(default_factory=set)
    """What the user should know of how the text came about."""
    setting: Setting | None = None
    """None for plain text."""
    at_once: str | None = None
    """For a run that areno 0.1.0 began: the conversation in one rendering, which is what that release trained on."""
    most: float = math.inf
    """A sequence with more tokens may be left without its end, and without the turns after it."""
    modes: Counter[bool] = field(default_factory=Counter)
    """Once it is encoded: how many of its turns are trained with thinking on, and off."""
    images: list[Image] = field(default_factory=list)
    """Those of the whole conversation, in their order."""

    def __post_init__(self) -> None:
        self.first: list[str] = []
        """The texts that are tokenized in a batch with those of other rows."""
        self.size, turns = 0, []
        while self.size < WINDOW and (turn := next(self.turns, None)):
            turns.append(turn)
            self.first += [turn.prompt, turn.prompt + turn.answer]
            self.size += len(self.first[-1])
        self.turns = chain(turns, self.turns)


class Encoder:
    """Each trained answer follows the ids that `tokenizer.apply_chat_template` gives as the prompt for it.

    The one exception is that a message can never spell a control token.
    """

    def __init__(
        self,
        tokenizer: Any,
        template_options: dict[str, Any] | None = None,
        *,
        date: datetime.date | None = None,
        for_old_run: bool = False,
    ) -> None:
        """A run that areno 0.1.0 began goes on in the template's default mode, whether or not an answer reasons."""
        self.tokenizer, self.vocabulary_size, self.for_old_run = tokenizer, len(tokenizer), for_old_run
        self.template = Template(tokenizer, template_options or {}, date or datetime.date.today())
        backend, frame = tokenizer.backend_tokenizer, self.template.frame
        added = backend.get_added_tokens_decoder()
        self.is_added = np.isin(np.arange(self.vocabulary_size), list(added))
        """[vocabulary]: the tokens that the tokenizer has besides those that it learnt from text."""
        control = {
            token_id: token
            for token_id, token in added.items()
            if token.content not in PLAIN_TAGS and (token.special or _marks_turns(token.content, frame))
        }
        self._control = ControlTokens(backend, control)
        self._borders = any_of(token.content for token in control.values() if _starts_afresh(token, frame))
        self._turns = Turns(self.template, self._control.pattern, tokenizer.eos_token)
        self._bos, self._eos = [tokenizer.bos_token_id] if adds_bos(tokenizer) else [], tokenizer.eos_token

        self.stop_ids: list[int] = tokenizer.convert_tokens_to_ids(self._turns.stops)
        """The tokens at which generation ends."""
        self.pad_id: int = self.stop_ids[0] if tokenizer.pad_token_id is None else tokenizer.pad_token_id

    @cached_property
    def fingerprint(self) -> str:
        """A hash of all that decides the ids of a text."""
        self._control.reset()
        tokenizer = [self.tokenizer.backend_tokenizer.to_str(), self.tokenizer.special_tokens_map, self._bos]
        template = [self.tokenizer.chat_template, self.template.options, self.template.date, self.for_old_run]
        return hashlib.sha256(json.dumps([tokenizer, template], sort_keys=True, default=str).encode()).hexdigest()

    def prompt(self, messages: list[Message], tools: Tools = None, variables: dict | None = None) -> list[int]:
        """The ids from which the model generates the assistant's next turn."""
        [[sequence]] = self.encode([self.render_prompt(messages, tools, variables)])
        return sequence.ids.tolist()

    def prompt_text(self, messages: list[Message]) -> str:
        return self.render_prompt(messages).first[0]

    def render_prompt(self, messages: list[Message], tools: Tools = None, variables: dict | None = None) -> Text:
        messages, setting, notes = self._fit(messages, tools, variables)
        setting, thinking = self._in_mode(setting, None)
        turn = Turn(self.template.render(messages, setting, ask=True), thinking=thinking)
        return Text(iter([turn]), notes, setting, images=self._images(messages))

    def render_conversation(
        self,
        messages: list[Message],
        tools: Tools = None,
        variables: dict | None = None,
        *,
        train_on: str = "assistant",
        context: int = 0,
        reasons: bool | None = None,
    ) -> Text:
        """The first `context` messages are a prompt, whose assistant turns are not trained.

        `reasons` says for all answers what each otherwise says for itself: whether it has reasoning.
        """
        messages, setting, notes = self._fit(messages, tools, variables)
        # A greeting that opens the conversation answers nothing, and no prompt leads to it.
        places = [
            at for at in range(1 if train_on == "all" else max(context, 1), len(messages)) if _answers(messages[at])
        ]
        if train_on != "all":
            places = [at for at in places if messages[at].get("weight") != 0][-1 if train_on == "last" else 0 :]

        def before_question(start: int, end: int, setting: Setting) -> str | None:
            if train_on != "all" or not start:
                return "" if train_on == "all" else None
            changed = [message | {"content": f"?{message['content']}"} for message in messages[start:end][:1]]
            return self.template.render(messages[:start] + changed, setting, ask=not changed)

        def turns() -> Iterator[Turn]:
            start, own, whole = 0, setting, None
            for at in places:
                own, thinking = self._in_mode(setting, self.reasons(messages[at]) if reasons is None else reasons)
                prompt, is_last = self.template.render(messages[:at], own, ask=True), at == len(messages) - 1
                answer = self._turns.answer(prompt, messages[: at + 1], own, is_last=is_last)
                notes.update(answer.notes)
                trained = messages[at].get("weight") != 0
                yield Turn(prompt, answer.text, trained, thinking, before_question(start, at, own))
                start, whole = at + 1, prompt + answer.text + answer.rest if is_last else None
            if whole:
                yield Turn(whole, before_question=whole if train_on == "all" else None, is_end=True)
            else:
                is_end = bool(places) and train_on != "all"
                before = before_question(start, len(messages), own)
                yield Turn(self.template.render(messages, own), before_question=before, is_end=is_end)

        at_once = self.template.render(messages, setting) if self.for_old_run else None
        return Text(turns(), notes, setting, at_once, images=self._images(messages))

    def reasons(self, message: Message) -> bool:
        return "reasoning_content" in self.template.with_reasoning_apart(message)

    def render_document(self, text: str) -> Text:
        """Plain text, trained whole. It may be a chat rendered beforehand, so its special tokens count as such."""
        check_characters(text)
        notes = {"special tokens in plain text, kept as tokens"} if self._control.pattern.search(text) else set()
        return Text(iter([Turn(text)]), notes)

    def encode(self, texts: Sequence[Text]) -> Iterator[list[TokenSequence]]:
        """The sequences of each text."""
        pieces = Pieces(self._control, self._borders, (own for text in texts for own in text.first))
        for text in texts:
            yield _sequences(text, pieces) if text.setting else [self._document(text, pieces)]

    def _document(self, text: Text, pieces: Pieces) -> TokenSequence:
        """With one beginning-of-text token, if the model uses it, and one end-of-text token."""
        ids = pieces.ids(text.first[0], text.most)
        opening = [] if ids[:1].tolist() == self._bos else self._bos
        closing = [] if text.first[0].rstrip().endswith(self._eos) else [self.tokenizer.eos_token_id]
        ids = np.concatenate([opening, ids, closing], dtype=np.int32, casting="unsafe")
        return TokenSequence(ids, np.ones(len(ids), dtype=np.bool_))

    def _fit(
        self, messages: list[Message], tools: Tools, variables: dict | None
    ) -> tuple[list[Message], Setting, set[str]]:
        """The conversation as the template gets it."""
        template = self.template
        given = [list(map(template.as_history, messages)), tools, variables or {}]
        hidden = self._control.hide(given)
        setting = template.setting_for(*hidden)
        notes = {
            f"{what} written into the messages' text, for want of a place in the chat template"
            for what in setting.steps.intersection(WRITTEN_AS_TEXT)
        }
        if hidden != given:
            notes.add("special tokens spelt in a message, kept as text")
        return hidden[0], setting, notes

    def _images(self, messages: list[Message]) -> list[Image]:
        shown = attachments(messages)
        for image, placeholder in ((own.image, own.placeholder) for own in shown[:1] if own.image):
            for spelling in (placeholder, self.tokenizer.convert_ids_to_tokens(image.token)):
                if not self._control.pattern.fullmatch(spelling or ""):  # a message could otherwise spell it
                    raise InputError(f"the tokenizer lacks the special token {spelling}, which stands for an image.")
        return [own.image for own in shown if own.image]

    def _in_mode(self, setting: Setting, reasons: bool | None) -> tuple[Setting, bool | None]:
        """The row's own variable decides, then the recipe's, then whether the answer has reasoning."""
        if not (switch := self.template.switch):
            return setting, None
        mode = (self.template.options | setting.variables).get(switch, None if self.for_old_run else reasons)
        if mode is None:
            return setting, self.template.thinks_by_default
        if not isinstance(mode, bool):
            raise InputError(f"the chat template's `{switch}` is {mode!r}. Use true or false, without quotes.")
        return replace(setting, variables=setting.variables | {switch: mode}), mode


def _sequences(text: Text, pieces: Pieces) -> list[TokenSequence]:
    """A turn goes on in the sequence before it if its prompt begins with those very ids, and otherwise starts one."""
    sequences: list[TokenSequence] = []
    for turn in text.turns:
        ids, asked = pieces.continued(turn.prompt, turn.answer, text.most)
        goes_on = bool(sequences) and starts_with(ids, sequences[-1].ids)
        if turn.is_end and not goes_on:
            break
        trained = (np.arange(len(ids)) >= asked) & turn.trained
        earlier = sequences.pop().trained if goes_on else trained[:0]
        if turn.before_question is not None:
            start = len(earlier) if goes_on else _shared_length(ids, pieces.ids(turn.before_question, text.most))
            trained[start:asked] = True
        trained[: len(earlier)] = earlier
        sequences.append(TokenSequence(ids, trained))
        if asked > text.most:
            break
        if turn.thinking is not None and turn.trained:
            text.modes[turn.thinking] += 1
    if text.at_once and (sequences[1:] or not starts_with(sequences[0].ids, pieces.ids(text.at_once, text.most))):
        text.notes.add(CORRECTED)
    return [_with_images(sequence, text.images) for sequence in sequences] if text.images else sequences


def _with_images(sequence: TokenSequence, images: list[Image]) -> TokenSequence:
    """No model writes an image's tokens, so they are not trained even where prompts are."""
    found = placed(images, sequence.ids)
    for image in found:
        sequence.trained[image.start : image.end] = False
    return replace(sequence, images=found)


def _shared_length(one: Ids, other: Ids) -> int:
    length = min(len(one), len(other))
    return int(np.append(one[:length] != other[:length], True).argmax())


def _marks_turns(token: str, frame: str) -> bool:
    """Some tokenizers, such as DeepSeek's, do not flag their role tokens as special."""
    return token in frame and token.startswith(("<", "["))


def _starts_afresh(token: Any, frame: str) -> bool:
    """Whether the template writes this token, and what stands before it has no bearing on how it is matched."""
    return token.content in frame and not (token.lstrip or token.single_word or token.normalized)


def _answers(message: Message) -> bool:
    return message["role"] == "assistant" and bool(message["content"].strip() or message.get("tool_calls"))
