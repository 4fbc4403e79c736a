"""From samples to rows: what each method trains on, which rows are left out, and what becomes of long ones."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from areno.data.encoder import Encoder, Text
from areno.data.readers.record import located
from areno.data.rows import Row, TokenSequence
from areno.data.sample import Sample
from areno.errors import InputError
from areno.recipe.methods import RowForm

_BATCH_CHARACTERS = 500_000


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

    @property
    def topic(self) -> str:
        """The first question. Rows that share it stay on one side of a held-out split."""
        return next((message["content"] for message in self.sample.messages if message["role"] == "user"), "")


def encode_samples(samples: Iterable[Sample], encoder: Encoder, rules: RowRules) -> Iterator[Outcome]:
    longest_kept = math.inf if rules.overlong in ("truncate", "split") else rules.max_length
    for batch in _rendered_batches(samples, encoder, rules):
        sequences = iter(_encode(batch, encoder, longest_kept))
        for outcome, texts in batch:
            if not outcome.dropped:
                with located(outcome.sample.where):
                    own = tuple(next(sequences) for _ in texts) or (_ready(outcome.sample, encoder),)
                    _make_rows(outcome, own, rules)
            yield outcome


def _encode(batch: list[tuple[Outcome, list[Text]]], encoder: Encoder, longest: float) -> list[TokenSequence]:
    try:
        return encoder.encode([text for _, texts in batch for text in texts], longest)
    except InputError:
        for outcome, texts in batch:  # once more one by one, to name the row
            with located(outcome.sample.where):
                encoder.encode(texts, longest)
        raise


def _rendered_batches(
    samples: Iterable[Sample], encoder: Encoder, rules: RowRules
) -> Iterator[list[tuple[Outcome, list[Text]]]]:
    batch, size = [], 0
    for sample in samples:
        outcome = Outcome(sample, dropped=_flaw(sample, rules.form))
        with located(sample.where):
            texts = [] if outcome.dropped else _render(sample, encoder, rules)
        outcome.notes.update(*(text.notes for text in texts))
        batch.append((outcome, texts))
        size += 100 + sum(len(text.text) for text in texts) + (len(sample.tokens[0]) if sample.tokens else 0)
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
    if not any(message["content"].strip() for message in sample.messages if message["role"] != "assistant"):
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
    return [_render_sequence(kind, sample, encoder, rules.train_on) for kind in rules.form.sequences]


def _render_sequence(kind: str, sample: Sample, encoder: Encoder, train_on: str) -> Text:
    match kind:
        case "conversation":
            return encoder.render_conversation(sample.messages, sample.tools, train_on=train_on, context=sample.context)
        case "chosen":
            return encoder.render_conversation(sample.messages, sample.tools, context=sample.context)
        case "rejected":
            return encoder.render_conversation(sample.rejected, sample.tools, context=sample.context)
        case _:
            return encoder.render_prompt(sample.prompt, sample.tools)


def _ready(sample: Sample, encoder: Encoder) -> TokenSequence:
    assert sample.tokens is not None
    ids, trained = sample.tokens
    if (wrong := next((token for token in ids if not 0 <= token < encoder.vocabulary_size), None)) is not None:
        raise InputError(
            f"input_ids holds {wrong}, but the tokenizer has {encoder.vocabulary_size} tokens. "
            "Were the rows made with another tokenizer?"
        )
    return TokenSequence(np.array(ids, dtype=np.int32), np.array(trained, dtype=np.bool_))


def _make_rows(outcome: Outcome, sequences: tuple[TokenSequence, ...], rules: RowRules) -> None:
    sample, limit = outcome.sample, rules.max_length
    pieces, problem = [sequences], "no trained token"
    if (length := max(map(len, sequences))) > limit:
        overlong = rules.overlong if rules.overlong != "auto" else "drop" if sample.text is None else "split"
        if overlong == "error":
            raise InputError(f"{length} tokens, but `data.max_length` is {limit}. Raise it, or set `data.overlong`.")
        if overlong == "drop":
            outcome.dropped = f"longer than {limit} tokens"
            return
        # A piece begins with the last token of the one before, so that every token is still predicted once.
        starts = range(0, length - 1, limit - 1) if overlong == "split" else [0]
        pieces = [tuple(sequence[start : start + limit] for sequence in sequences) for start in starts]
        problem = f"no trained token among the first {limit}"
        outcome.notes.add(f"{'split into pieces of' if overlong == 'split' else 'truncated to'} {limit} tokens")

    if rules.form.has_answers:
        pieces = [piece for piece in pieces if all(sequence.target_count for sequence in piece)]
    if len(sequences) == 2 and pieces and np.array_equal(pieces[0][0].ids, pieces[0][1].ids):
        pieces, problem = [], "chosen and rejected are the same"
    fields = sample.fields if rules.form.keeps_fields else {}
    outcome.rows = [Row(piece, sample.record.file, sample.record.line, fields=fields) for piece in pieces]
    if not pieces:
        outcome.dropped, outcome.notes = problem, set()
