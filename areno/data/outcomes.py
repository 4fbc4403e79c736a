"""From samples to rows: what each method trains on, which rows are left out, and what becomes of long ones."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from areno.data.chat.template import Setting
from areno.data.encoder import Encoder, Text
from areno.data.images.attachments import attachments
from areno.data.images.image import Image
from areno.data.readers.record import located
from areno.data.rows import Row, TokenSequence
from areno.data.sample import Sample
from areno.errors import InputError
from areno.recipe.methods import RowForm

SEVERAL_SEQUENCES = "trained as several sequences, because a later prompt shows an answer otherwise than it was written"

_BATCH_CHARACTERS = 500_000
_IMAGE_BYTES_PER_CHARACTER = 50


@dataclass(frozen=True)
class RowRules:
    """The settings that decide a row's tokens."""

    form: RowForm
    train_on: str
    max_length: int
    overlong: str


@dataclass
class Outcome:
    """What became of one sample."""

    sample: Sample
    rows: list[Row] = field(default_factory=list)
    dropped: str | None = None
    notes: set[str] = field(default_factory=set)
    settings: list[Setting] = field(default_factory=list)
    """What its conversations were rendered with."""
    modes: Counter[bool] = field(default_factory=Counter)
    """How many of its turns are trained with thinking on, and off."""
    added_targets: set[int] = field(default_factory=set)
    """The tokenizer's added tokens among those that it trains."""

    @property
    def images(self) -> list[Image]:
        return [own.image for own in attachments(self.sample.messages + self.sample.rejected) if own.image]

    @property
    def topic(self) -> str:
        """The first image, or else the first question. Rows that share it stay on one side of a held-out split."""
        if images := self.images:
            return images[0].digest
        return next((message["content"] for message in self.sample.messages if message["role"] == "user"), "")


def encode_samples(samples: Iterable[Sample], encoder: Encoder, rules: RowRules) -> Iterator[Outcome]:
    for batch in _rendered_batches(samples, encoder, rules):
        encoded = encoder.encode([text for _, own in batch for text in own])
        for outcome, own in batch:
            if not outcome.dropped:
                with located(outcome.sample.where):
                    _make_rows(outcome, [next(encoded) for _ in own] or [[_ready(outcome.sample, encoder)]], rules)
                _add_facts(outcome, own, encoder)
            yield outcome


def _overlong(sample: Sample, rules: RowRules) -> str:
    if rules.overlong == "split" and attachments(sample.messages):
        return "drop"  # a later piece would answer without the image
    return rules.overlong if rules.overlong != "auto" else "drop" if sample.text is None else "split"


def _rendered_batches(
    samples: Iterable[Sample], encoder: Encoder, rules: RowRules
) -> Iterator[list[tuple[Outcome, list[Text]]]]:
    batch, size = [], 0
    for sample in samples:
        outcome = Outcome(sample, dropped=_flaw(sample, rules.form))
        with located(sample.where):
            texts = [] if outcome.dropped else _render(sample, encoder, rules)
        for text in texts:
            text.most = math.inf if _overlong(sample, rules) == "split" else rules.max_length
        outcome.notes.update(sample.record.notes)
        batch.append((outcome, texts))
        size += 100 + sum(text.size for text in texts) + (len(sample.tokens[0]) if sample.tokens else 0)
        size += sum(len(image.source) for image in outcome.images) // _IMAGE_BYTES_PER_CHARACTER
        if size > _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    yield batch


def _flaw(sample: Sample, form: RowForm) -> str | None:
    """Why nothing good can be learnt from the sample, if that shows before it is tokenized."""
    if sample.tokens is not None:
        return None
    if sample.text is not None:
        return None if sample.text.strip() else "empty text"
    if not any(own["content"].strip() or "images" in own for own in sample.messages if own["role"] != "assistant"):
        return "empty prompt"
    for kind in form.sequences if form.has_answers else ():
        messages = sample.rejected if kind == "rejected" else sample.messages
        answers = [message for message in messages[sample.context :] if message["role"] == "assistant"]
        if not any(answer["content"].strip() or "tool_calls" in answer for answer in answers):
            return "empty answer" if answers else "no answer"
    return None


def _render(sample: Sample, encoder: Encoder, rules: RowRules) -> list[Text]:
    if sample.tokens is not None:
        return []
    if sample.text is not None:
        return [encoder.render_document(sample.text)]
    return [_render_side(kind, sample, encoder, rules.train_on) for kind in rules.form.sequences]


def _render_side(kind: str, sample: Sample, encoder: Encoder, train_on: str) -> Text:
    given = sample.tools, sample.variables
    if kind == "prompt":
        return encoder.render_prompt(sample.prompt, *given)
    if kind == "conversation":
        return encoder.render_conversation(sample.messages, *given, train_on=train_on, context=sample.context)
    if kind == "judged":  # a whole conversation's label is about its last answer
        train_on = "assistant" if sample.context else "last"
        return encoder.render_conversation(sample.messages, *given, train_on=train_on, context=sample.context)
    # The two sides of a pair answer the same prompt, so they have one thinking mode between them.
    reasons = any(map(encoder.reasons, sample.messages[sample.context :] + sample.rejected[sample.context :]))
    messages = sample.rejected if kind == "rejected" else sample.messages
    return encoder.render_conversation(messages, *given, context=sample.context, reasons=reasons)


def _ready(sample: Sample, encoder: Encoder) -> TokenSequence:
    assert sample.tokens is not None
    ids, trained = sample.tokens
    if (wrong := next((token for token in ids if not 0 <= token < encoder.vocabulary_size), None)) is not None:
        raise InputError(
            f"input_ids holds {wrong}, but the tokenizer has {encoder.vocabulary_size} tokens. "
            "Were the rows made with another tokenizer?"
        )
    return TokenSequence(np.array(ids, dtype=np.int32), np.array(trained, dtype=np.bool_))


def _make_rows(outcome: Outcome, sides: list[list[TokenSequence]], rules: RowRules) -> None:
    sample, limit = outcome.sample, rules.max_length
    sequences = [
        replace(own, side=number) if number else own for number, side in enumerate(sides, sample.is_bad) for own in side
    ]
    pieces, problem = [sequences], "no trained token"
    if (length := max(map(len, sequences))) > limit:
        if (overlong := _overlong(sample, rules)) == "error":
            raise InputError(
                f"at least {length} tokens, but `data.max_length` is {limit}. Raise it, or set `data.overlong`."
            )
        if overlong == "drop":
            outcome.dropped = f"longer than {limit} tokens"
            return
        # A piece begins with the last token of the one before, so that every token is still predicted once.
        starts = range(0, length - 1, limit - 1) if overlong == "split" else [0]
        pieces = [[sequence[start : start + limit] for sequence in sequences] for start in starts]
        problem = f"no trained token among the first {limit}"
        outcome.notes.add(f"{'split into pieces of' if overlong == 'split' else 'truncated to'} {limit} tokens")

    if rules.form.has_answers:
        pieces = [[sequence for sequence in piece if sequence.target_count] for piece in pieces]
    fields = sample.fields if rules.form.keeps_fields else {}
    chat = {} if rules.form.has_answers else sample.chat
    rows = (Row(tuple(piece), sample.record.file, sample.record.line, fields=fields, chat=chat) for piece in pieces)
    outcome.rows = [row for row in rows if len(row.sides) == len(sides)]
    if len(sides) == 2 and outcome.rows and _same_ids(*outcome.rows[0].sides):
        outcome.rows, problem = [], "chosen and rejected are the same"
    if not outcome.rows:
        outcome.dropped, outcome.notes = problem, set()


def _same_ids(one: list[TokenSequence], other: list[TokenSequence]) -> bool:
    return [(own.ids.tobytes(), own.images) for own in one] == [(own.ids.tobytes(), own.images) for own in other]


def _add_facts(outcome: Outcome, texts: list[Text], encoder: Encoder) -> None:
    if not outcome.rows:
        return
    for text in texts:
        outcome.notes |= text.notes
        outcome.modes += text.modes
        outcome.settings += [text.setting] if text.setting else []
    for row in outcome.rows:
        if len(row.sequences) > len(row.sides):
            outcome.notes.add(SEVERAL_SEQUENCES)
        for sequence in row.sequences:
            outcome.added_targets.update(sequence.ids[sequence.trained & encoder.is_added[sequence.ids]].tolist())
