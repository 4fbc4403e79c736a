"""From a record in any layout to a sample: a conversation, a pair of them, a document or ready tokens."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, Literal

from areno.data.images.attachments import (
    attachments,
    image_column,
    is_at_hand,
    refuse_other_media,
    with_column,
    without_images,
)
from areno.data.layouts import Choices, count_known, find_layout, note_unused_labels
from areno.data.messages import (
    Message,
    as_images,
    as_messages,
    as_text,
    as_tools,
    as_variables,
    is_absent,
    is_conversation,
    unpack,
)
from areno.data.readers import read_source
from areno.data.readers.record import Record, located
from areno.data.rows import IGNORED
from areno.errors import InputError
from areno.recipe import Method, method_of
from areno.recipe.methods import LABELLED
from areno.recipe.schema import Recipe, Source
from areno.textfile import plain_name

_TRANSCRIPT_TURN = re.compile(r"\n\n(Human|Assistant): ")
_SPELT_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content|value)["']""")
_LABELS = dict.fromkeys(["true", "yes", "1", "1.0"], True) | dict.fromkeys(["false", "no", "0", "0.0"], False)
_MASK_COLUMNS = ("completion_mask", "assistant_masks", "loss_mask")


@dataclass
class Sample:
    record: Record
    layout: dict[str, str]
    """The column of each part."""
    messages: list[Message] = field(default_factory=list)
    """The whole conversation; of a preference pair, the chosen one."""
    rejected: list[Message] = field(default_factory=list)
    context: int = 0
    """How many leading messages the row itself sets apart as its prompt."""
    tools: list[dict[str, Any]] | None = None
    variables: dict[str, Any] = field(default_factory=dict)
    """The row's `chat_template_kwargs`."""
    is_bad: bool = False
    """Whether its label says that the answer is one to avoid."""
    text: str | None = None
    tokens: tuple[list[int], list[bool]] | None = None
    """Ready ids, and which of them are trained."""

    @property
    def where(self) -> str:
        return f"{self.record.file}:{self.record.line}"

    @property
    def answer(self) -> str | None:
        """The text of the last message, if it is the assistant's."""
        return self.messages[-1]["content"] if self.messages and self.messages[-1]["role"] == "assistant" else None

    @property
    def prompt(self) -> list[Message]:
        """The messages before the answer."""
        return self.messages if self.answer is None else self.messages[:-1]

    @property
    def chat(self) -> dict[str, Any]:
        """See `Row.chat`."""
        answer = None if self.answer is None else self.messages[-1]
        return {
            "prompt": without_images(self.prompt),
            "answer": answer,
            "tools": self.tools,
            "variables": self.variables,
        }

    @property
    def fields(self) -> dict[str, Any]:
        """The record's columns, also under their plain names and their parts' names, and `answer` in any case."""
        values = _without_files(self.record.values) if attachments(self.messages) else self.record.values
        answer = {} if self.answer is None else {"answer": self.answer}
        parts = {part: values[column] for part, column in self.layout.items()}
        return answer | parts | {plain_name(column): value for column, value in values.items()} | values


def samples(recipe: Recipe, split: Literal["train", "eval"]) -> Iterator[Sample]:
    """Every sample in the files of `data.train` or `data.eval`. A held-out fraction has no files of its own."""
    sources = getattr(recipe.data, split)
    for source in sources if isinstance(sources, list) else []:
        yield from read_samples(source, recipe)


def chosen_columns(source: Source, recipe: Recipe) -> Choices:
    columns = source.columns or recipe.data.columns
    return tuple(columns.model_dump(exclude_none=True, exclude={"image"}).items()) if columns else ()


def chosen_images(source: Source, recipe: Recipe) -> str | Literal[False] | None:
    columns = source.columns or recipe.data.columns
    return columns.image if columns else None


def is_classifier(recipe: Recipe) -> bool:
    """Whether every answer in the data is a label."""
    named = all("label" in dict(chosen_columns(source, recipe)) for source in recipe.sources)
    return named and LABELLED in method_of(recipe).rows.layouts


def read_samples(
    source: Source, recipe: Recipe, model_sees: bool = False, *, for_old_run: bool = False
) -> Iterator[Sample]:
    """areno 0.1.0 left columns of images and other media unused, and a run that it began goes on so."""
    chosen, method = chosen_columns(source, recipe), method_of(recipe)
    images = False if for_old_run else chosen_images(source, recipe)
    unseen, previous, place = dict(chosen) | ({"image": images} if images else {}), None, 0
    for record in islice(read_source(source, partial(count_known, chosen)), source.limit):
        # A minified JSON file has all its rows on one line.
        place, previous = place + 1 if record[1:3] == previous else 1, record[1:3]
        if all(is_absent(value) or value == "" for value in record.values.values()):
            continue
        with located(f"{record.file}:{record.line}" + (f" (row {place} of the line)" if place > 1 else "")):
            layout = _layout(record.values, chosen, method)
            sample = _sample(note_unused_labels(record, layout, chosen) if method.rows.has_answers else record, layout)
            if not chosen and images is None:
                refuse_other_media(record.values)
            spare = [column for column in record.values if column not in layout.values()]
            column = None if images is False else image_column(spare, images)
            _add_images(sample, None if column and not images and _is_a_remark(sample, column, model_sees) else column)
        unseen = {part: name for part, name in unseen.items() if part not in sample.layout}
        yield sample
    if unseen and previous:
        part, name = unseen.popitem()
        raise InputError(f"{previous[0]}: `columns` takes the {part} from {name!r}, but no row has such a column.")


def _is_a_remark(sample: Sample, column: str, model_sees: bool) -> bool:
    """Text data often has such a column for a URL or a name. It stays unused where no image could be trained on."""
    values, folder = as_images(sample.record.values[column]), Path(sample.record.file).parent
    if not values or any(is_at_hand(value, folder) for value in values):
        return False
    return not (sample.messages and model_sees)


def _add_images(sample: Sample, column: str | None) -> None:
    images = as_images(sample.record.values[column]) if column else []
    if column and images:
        if not sample.messages:
            raise InputError(
                f"{column!r} has an image, which needs a question and an answer, but the row is plain text. "
                "To train on the text alone, write `columns: {image: false}` under `data`."
            )
        sample.layout = sample.layout | {"image": column}
        if not attachments(sample.messages) and any("<image>" in own["content"] for own in sample.messages):
            note = "`<image>` in a message kept as text. The row's images open its first question"
            sample.record = sample.record._replace(notes=(*sample.record.notes, note))
    sample.messages = with_column(sample.messages, images)
    sample.rejected = sample.rejected and with_column(sample.rejected, images)


def _without_files(value: Any) -> Any:
    """With None for the bytes of each image."""
    if isinstance(value, dict):
        return {key: _without_files(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_without_files, value))
    return None if isinstance(value, bytes) or (isinstance(value, str) and value.startswith("data:image/")) else value


def _layout(values: dict[str, Any], chosen: Choices, method: Method) -> dict[str, str]:
    # Where layouts were mixed in one table, each row has nulls in the columns of the others.
    if len(filled := tuple(column for column, value in values.items() if not is_absent(value))) < len(values):
        with suppress(InputError):
            return find_layout(filled, chosen, method)
    return find_layout(tuple(values), chosen, method)


def _sample(record: Record, layout: dict[str, str]) -> Sample:
    def read(part: str, reader: Callable[[Any], Any]) -> Any:
        try:
            return reader(record.values[layout[part]] if part in layout else None)
        except InputError as error:
            raise InputError(f"{layout[part]!r}: {error}") from None

    if "input_ids" in layout:
        return Sample(record, layout, tokens=_tokens(read("input_ids", _integers), read("labels", _integers), record))
    if "label" in layout and "text" in layout:
        turns = {"user": read("text", as_text), "assistant": read("label", as_text).strip()}
        return Sample(record, layout, [{"role": role, "content": text} for role, text in turns.items()], context=1)
    if "text" in layout:
        return Sample(record, layout, text=read("text", as_text))

    prompt = read("messages", as_messages) if "messages" in layout else read("prompt", partial(_turns, "user"))
    if (extra := read("input", as_text)).strip():
        last = prompt.pop() if prompt else {"role": "user", "content": ""}
        prompt.append(last | {"content": f"{last['content']}\n\n{extra}" if last["content"].strip() else extra})
    prompt = read("history", _history) + prompt

    sample = Sample(record, layout, prompt, tools=read("tools", as_tools))
    sample.variables = read("chat_template_kwargs", as_variables)
    sample.is_bad = "label" in layout and not read("label", _is_good)
    if "chosen" in layout:
        answers = [read(part, partial(_turns, "assistant")) for part in ("chosen", "rejected")]
        sample.messages, sample.rejected, sample.context = _preference(prompt, *answers)
    elif "response" in layout:
        sample.messages, sample.context = prompt + read("response", partial(_response, prompt)), len(prompt)
    if (system := read("system", as_text)).strip() and not any(m["role"] == "system" for m in sample.messages[:1]):
        opening = [{"role": "system", "content": system}]
        sample.messages, sample.rejected = opening + sample.messages, sample.rejected and opening + sample.rejected
        sample.context += 1
    return sample


def _turns(role: str, value: Any) -> list[Message]:
    """A prompt or an answer: text, one message, several, or a transcript as in Anthropic's preference data."""
    unpacked = unpack(value) if isinstance(value, str) and _SPELT_MESSAGES.match(value) else value
    if is_conversation(unpacked := [unpacked] if isinstance(unpacked, dict) else unpacked):
        return as_messages(unpacked)
    if isinstance(value, str) and value.startswith("\n\nHuman: "):
        _, *parts = _TRANSCRIPT_TURN.split(value.removesuffix("\n\nAssistant:"))
        return as_messages([{"role": who, "content": text} for who, text in zip(parts[::2], parts[1::2], strict=True)])
    return [{"role": role, "content": "" if value == [] else as_text(value)}]


def _response(prompt: list[Message], value: Any) -> list[Message]:
    """The turns after the prompt. A conversation that does not go on from there is JSON for the model to write."""
    turns = _turns("assistant", value)
    if turns[: len(prompt)] == prompt:
        return turns[len(prompt) :]
    return turns if turns[0]["role"] == "assistant" else [{"role": "assistant", "content": as_text(value)}]


def _is_good(value: Any) -> bool:
    if (word := as_text(value).strip().lower()) not in _LABELS:
        found = repr(word[:40]) if word else "empty"
        raise InputError(f"a label is true for a good answer and false for a bad one, but this one is {found}.")
    return _LABELS[word]


def _history(value: Any) -> list[Message]:
    """Alpaca's earlier turns, as [question, answer] pairs."""
    pairs = unpack(value)
    if isinstance(pairs, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        pairs = [{"role": role, "content": pair[i]} for pair in pairs for i, role in enumerate(("user", "assistant"))]
    return as_messages(pairs)


def _preference(
    prompt: list[Message], chosen: list[Message], rejected: list[Message]
) -> tuple[list[Message], list[Message], int]:
    """Both whole conversations, and how many messages they share."""
    if prompt and prompt[-1]["role"] == "assistant":
        prompt = prompt[:-1]  # a `messages` column that repeats the chosen answer
    if chosen[0]["role"] == "assistant":
        chosen, rejected = prompt + chosen, prompt + rejected
    shared = 0
    while shared < min(len(chosen), len(rejected)) - 1 and chosen[shared] == rejected[shared]:
        shared += 1
    if chosen[shared]["role"] != "assistant" or rejected[shared]["role"] != "assistant":
        raise InputError("chosen and rejected must be the same conversation up to an assistant's turn.")
    return chosen, rejected, shared


def _integers(value: Any) -> list[int] | None:
    numbers = unpack(value)
    if numbers is not None and not (isinstance(numbers, list) and all(isinstance(n, int) for n in numbers)):
        raise InputError(f"expected a list of whole numbers, not {as_text(value)[:40]!r}.")
    return numbers


def _tokens(ids: list[int] | None, labels: list[int] | None, record: Record) -> tuple[list[int], list[bool]]:
    ids = ids or []
    columns = {name: _integers(record.values.get(name)) for name in ("attention_mask", *_MASK_COLUMNS)}
    for name, values in {"labels": labels, **columns}.items():
        if values is not None and len(values) != len(ids):
            raise InputError(f"{name} has {len(values)} entries, but input_ids has {len(ids)}.")
    real = columns.pop("attention_mask")
    kept = [at for at in range(len(ids)) if real is None or real[at]]
    labels = labels or ids
    if (wrong := next((at for at in kept if labels[at] not in (IGNORED, ids[at])), None)) is not None:
        raise InputError(
            f"labels[{wrong}] is {labels[wrong]}, but input_ids[{wrong}] is {ids[wrong]}. "
            f"A label is its own token's id, not shifted, or {IGNORED}."
        )
    masks = [mask for mask in columns.values() if mask]
    return [ids[at] for at in kept], [labels[at] != IGNORED and all(mask[at] for mask in masks) for at in kept]
