"""Which column plays which part, from the columns' names."""

from collections.abc import Sequence
from functools import lru_cache

from areno.data.readers.record import Record
from areno.errors import InputError
from areno.recipe.methods import LABELLED, QUESTION, TEXT, Method
from areno.textfile import plain_name

NAMES = {
    "input_ids": ["input_ids"],
    "labels": ["labels"],
    "messages": ["messages", "conversations", "conversation", "dialogue", "dialog", "chat"],
    "system": ["system", "system_prompt", "system_message"],
    "prompt": ["prompt", "instruction", "question", "query", "problem", "user", "human"],
    "input": ["input", "context"],
    "response": ["response", "completion", "output", "answer", "solution", "target", "assistant", "reply"],
    "chosen": ["chosen", "chosen_response", "response_chosen", "preferred_output"],
    "rejected": ["rejected", "rejected_response", "response_rejected", "non_preferred_output"],
    "text": ["text", "content", "document"],
    "tools": ["tools", "functions"],
    "chat_template_kwargs": ["chat_template_kwargs"],
    "history": ["history"],
}
"""For each part, the column names that are taken to mean it."""

_PART = {name: part for part, names in NAMES.items() for name in names}
_PART |= {f"{name}s": _PART[name] for name in ("prompt", "instruction", "question", "response", "answer", "output")}

_LABELS = ("label_text", "label_name", "label", "labels", "class", "category", "intent", "sentiment", "target")
"""The names of a classifier's labels, best first. Such a column is trained on only where the recipe names it."""
_VERDICTS = ("label", "kto_tag")
"""The names of a column that marks an answer good or bad."""
_IDS = ("id", "idx", "index")

Choices = tuple[tuple[str, str], ...]
"""A recipe's `columns`, as (part, column) pairs."""


class LayoutError(InputError):
    """The columns' names do not tell which is which."""


def count_known(chosen: Choices, cells: Sequence[str]) -> int:
    """How many of the cells are names of columns that play a part."""
    names = {plain_name(column) for _, column in chosen}
    plain = [plain_name(cell) for cell in cells if len(cell) < 200]
    if "text" in plain:
        names.add("label")
    return sum(name in _PART or name in names for name in plain)


@lru_cache(maxsize=256)
def classifier_columns(columns: tuple[str, ...]) -> dict[str, str]:
    """The `text` and the `label`, if the columns look like a classifier's. Else nothing."""
    named = {plain_name(column): column for column in columns}
    label = next((named[name] for name in _LABELS if name in named), None)
    others = [name for name in named if name not in (*_LABELS, *_IDS)]
    texts = [name for name in others if _PART.get(name) == "text"] or others
    return {"text": named[texts[0]], "label": label} if label and len(texts) == 1 else {}


@lru_cache(maxsize=256)
def verdict_column(columns: tuple[str, ...]) -> str | None:
    return next((column for column in columns if plain_name(column) in _VERDICTS), None)


def note_unused_labels(record: Record, layout: dict[str, str], chosen: Choices) -> Record:
    """Text with labels may be meant as plain text. A recipe says which by naming one column or the other."""
    if "label" not in layout and "text" not in layout and has_verdict(record, ("false",)):
        note = "labelled false, and trained on like any other. `method: kto` learns to avoid such answers"
        return record._replace(notes=(*record.notes, note))
    if chosen or "text" not in layout or not (label := classifier_columns(tuple(record.values)).get("label")):
        return record
    note = (
        f"trained as plain text, without {label!r}. Under `data`, write `columns: {{label: {_yaml(label)}}}` to "
        f"train a classifier, or `columns: {{text: {_yaml(layout['text'])}}}` if plain text is meant"
    )
    return record._replace(notes=(*record.notes, note))


def has_verdict(record: Record, words: tuple[str, ...] = ("true", "false")) -> bool:
    """Whether the row surely judges its answer. A label of 0 or 1 may as well be a class."""
    column = verdict_column(tuple(record.values))
    return column is not None and str(record.values[column]).strip().lower() in words


@lru_cache(maxsize=256)
def find_layout(columns: tuple[str, ...], chosen: Choices, method: Method) -> dict[str, str]:
    """Maps each part in use to its column."""
    named = {part: _named(columns, part, name) for part, name in chosen}
    candidates: dict[str, list[str]] = {part: [column] for part, column in named.items() if column}
    for column in columns:
        part = _PART.get(plain_name(column))
        if part and part not in named and column not in named.values():
            candidates.setdefault(part, []).append(column)
    if "prompt" not in candidates and "input" in candidates and "input" not in named:
        candidates["prompt"] = candidates.pop("input")
    if "label" in method.rows.usual_parts and "label" not in named and (verdict := verdict_column(columns)):
        candidates["label"] = [verdict]
    answers = [column for column in candidates.get("response", []) if plain_name(column) == "answer"]
    if answers and not method.rows.has_answers:  # rewards compare with the answer, not with a worked solution beside it
        candidates["response"] = answers

    for needed, optional in method.rows.layouts:
        if not set(needed) <= set(candidates) or not set(named) <= {*needed, *optional}:
            continue
        if needed == ("text",) and "text" not in named and {"prompt", "response"} & set(candidates):
            break  # more likely half of a pair than a document
        if needed == ("text",) and "text" not in named and "role" in map(plain_name, columns):
            raise InputError('this row is a single message. A row holds a whole conversation: {"messages": [...]}')
        parts = [part for part in (*needed, *optional) if part in candidates]
        if unclear := next((part for part in parts if len(candidates[part]) > 1), None):
            raise LayoutError(
                f"{' and '.join(map(repr, candidates[unclear]))} could each be the {unclear}. "
                f"Choose under `data` in the recipe:\n  columns: {{{unclear}: {_yaml(candidates[unclear][0])}}}"
            )
        return {part: candidates[part][0] for part in parts}
    raise LayoutError(_unknown_layout(columns, candidates, method))


def _named(columns: tuple[str, ...], part: str, name: str) -> str:
    matches = [name] if name in columns else [c for c in columns if plain_name(c) == plain_name(name)]
    if len(matches) == 1:
        return matches[0]
    if not matches and part in QUESTION:
        return ""  # rows may leave out what is optional; a column that no row has is caught after the last
    raise InputError(f"`columns` takes the {part} from {name!r}, but the row's columns are {_listed(columns)}.")


def _unknown_layout(columns: tuple[str, ...], candidates: dict[str, list[str]], method: Method) -> str:
    taken = {part: candidates[part][0] for part in method.rows.usual_parts if part in candidates}
    spare = [c for c in columns if c not in taken.values() and plain_name(c) not in _IDS]
    if LABELLED in method.rows.layouts and classifier_columns(columns):
        taken = dict(classifier_columns(columns))
    elif TEXT in method.rows.layouts and not taken and len(spare) == 1:
        taken = {"text": spare[0]}
    else:
        taken = {part: taken.get(part) or (spare.pop(0) if spare else "COLUMN") for part in method.rows.usual_parts}
    return (
        f"no layout for {method.name} has the columns {_listed(columns)}. If the row is whole and a table has its "
        "header, say which column is which under `data` in the recipe, for example:\n"
        f"  columns: {{{', '.join(f'{part}: {_yaml(column)}' for part, column in taken.items())}}}"
    )


def _listed(columns: tuple[str, ...]) -> str:
    return ", ".join(repr(column[:40]) for column in columns[:30]) or "(none)"


def _yaml(column: str) -> str:
    return column if column.isidentifier() else "'" + column[:40].replace("'", "''") + "'"
