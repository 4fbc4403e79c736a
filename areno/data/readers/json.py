"""JSON and JSON Lines, streamed. The content decides which a file is, since names often lie."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from itertools import count
from typing import Any, TextIO

from areno.data.readers.record import MAX_DEPTH, MAX_ROW_CHARACTERS, TOO_DEEP, TOO_LARGE, Known, Opener, Record, located
from areno.data.readers.shapes import is_message, rows_by_column, wrapped_key
from areno.errors import InputError

# What may stand between rows: commas, comments, a chatbot's code fence, and what joined or DOS files leave behind.
_BETWEEN_ROWS = re.compile(r"(?:[\s,\ufeff\x1a\x1e]+|(?://|#|```)[^\n]*)*")
# Token ids and messages come in millions of small items, which are not worth stepping through to refuse the row.
_LONG_ROW = re.compile(r'\{\s*"(input_ids"\s*:\s*\[\s*\d|\w+"\s*:\s*\[\s*\{\s*"(role|from)")')


class Number(float):
    """A float that prints as it was written, so that an answer of 1.50 is not learnt as 1.5."""

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling

    def __str__(self) -> str:
        return self.spelling


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise InputError(f"the key {key!r} stands twice in one object. Remove one.")
    return values


_DECODER = json.JSONDecoder(object_pairs_hook=_object, parse_float=Number)


def decode(text: str, start: int = 0) -> tuple[Any, int]:
    """The JSON value at `start`, and where it ends."""
    try:
        value, end = _DECODER.raw_decode(text, start)
    except RecursionError:
        raise InputError(TOO_DEEP) from None
    except (InputError, json.JSONDecodeError):
        raise
    except ValueError:
        raise InputError("a number has too many digits. Put it in quotes.") from None
    if end - start > MAX_ROW_CHARACTERS:
        raise InputError(TOO_LARGE)
    if text.count("[", start, end) + text.count("{", start, end) > MAX_DEPTH and _too_deep(value):
        raise InputError(TOO_DEEP)
    return value, end


def _too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
        level = [child for child in children if isinstance(child, dict | list)]
    return bool(level)


class _Cursor:
    """A place in a file of which only the part around the current row is in memory."""

    def __init__(self, file: TextIO, name: str) -> None:
        self.file, self.name = file, name
        self.text, self.at, self.line = "", 0, 1

    def move(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.at = to

    def _read_more(self) -> bool:
        pending = self.text[self.at :]
        more = self.file.read(max(len(pending), 1 << 20)) if len(pending) <= MAX_ROW_CHARACTERS else ""
        if more:
            self.text, self.at = pending + more, 0
        return bool(more)

    def next_character(self) -> str:
        """Moves to the next thing that matters. Empty at the end of the file."""
        while True:
            end = _BETWEEN_ROWS.match(self.text, self.at).end()  # type: ignore[union-attr]
            if end + 1 < len(self.text) or not self._read_more():
                break
        if end - self.at > MAX_ROW_CHARACTERS:
            raise InputError(f"{self.name}:{self.line}: {TOO_LARGE}")
        self.move(end)
        return self.text[end : end + 1]

    def peek_value(self) -> tuple[Any, int]:
        while True:
            try:
                with located(f"{self.name}:{self.line}"):
                    return decode(self.text, self.at)
            except json.JSONDecodeError as error:
                if not self._read_more():
                    raise InputError(self._explain(error)) from None

    def take_value(self) -> Any:
        value, end = self.peek_value()
        if end == len(self.text) and self._read_more():  # a number may go on
            return self.take_value()
        self.move(end)
        return value

    def members(self) -> Iterator[Any]:
        """Steps through the array or object that starts here. At each position or key, the caller takes the value."""
        line, (kind, close) = self.line, ("array", "]") if self.next_character() == "[" else ("object", "}")
        self.move(self.at + 1)
        for position in count():
            if (character := self.next_character()) == close:
                break
            if not character:
                raise InputError(f"{self.name}:{line}: this {kind} has no closing {close}. Is the file cut short?")
            yield position if kind == "array" else self._take_key()
        self.move(self.at + 1)

    def _take_key(self) -> str:
        key = self.take_value()
        if not isinstance(key, str) or self.next_character() != ":":
            raise InputError(f'{self.name}:{self.line}: not valid JSON: expected "key": value, near {key!r:.40}.')
        self.move(self.at + 1)
        self.next_character()
        return key

    def _explain(self, error: json.JSONDecodeError) -> str:
        rest = self.text[error.pos :]
        if error.msg.startswith("Unterminated") or len(rest) < 8 or rest.isspace():
            if len(self.text) - self.at > MAX_ROW_CHARACTERS:
                return f"{self.name}:{self.line}: {TOO_LARGE}"
            if error.msg.startswith("Unterminated") or not rest.strip():
                return f"{self.name}:{self.line}: the file ends in the middle of this row. Complete or remove it."
        line = self.line + self.text.count("\n", self.at, error.pos)
        cause = "a line break or tab inside a string" if "control" in error.msg else error.msg.removesuffix(" at")
        if self.text[self.at : error.pos + 1].rstrip("]} \t\n").endswith(",") and rest.startswith((",", "]", "}")):
            cause = "a comma with nothing after it"
        place = f"column {error.colno}" if line == self.line else f"line {line}"
        return (
            f"{self.name}:{self.line}: not valid JSON at {place}: {cause}, "
            f"near {self.text[max(self.at, error.pos - 25) : error.pos + 25]!r}. Mend or remove the row."
        )


def read_json(opener: Opener, name: str, known: Known) -> Iterator[Record]:
    """Reads objects that follow one another or stand in an array, or the rows in a file's only object."""
    outline = _only_object(opener, name, whole=False)
    with located(name):
        wrapper = wrapped_key(outline, known)
        is_table = outline and wrapper is None and rows_by_column(outline, known) is not None
    if is_table:
        whole = _only_object(opener, name, whole=True)
        with located(name):
            rows = rows_by_column(whole, known) or []
        yield from (Record(values, name, number) for number, values in enumerate(rows, 1))
        return
    with opener() as file:
        cursor = _Cursor(file, name)
        for key in cursor.members() if wrapper is not None else ():
            if key == wrapper:
                yield from _array(cursor)
                return
            _container(cursor, whole=False)
        while character := cursor.next_character():
            yield from _array(cursor) if character == "[" else [_take_row(cursor, *cursor.peek_value())]


def _only_object(opener: Opener, name: str, *, whole: bool) -> dict[str, Any]:
    """The object that is all of the file. Empty if the file is anything else."""
    with opener() as file:
        cursor = _Cursor(file, name)
        if cursor.next_character() != "{":
            return {}
        try:
            value = cursor.take_value()
        except InputError as error:
            if TOO_LARGE not in str(error) or _LONG_ROW.match(cursor.text, cursor.at):
                raise
            # The limit is for one row, so each item of the object is held to it.
            value = _object([(key, _container(cursor, whole=whole)) for key in cursor.members()])
        return {} if cursor.next_character() else value


def _container(cursor: _Cursor, *, whole: bool) -> Any:
    """The value at the cursor, taken item by item. Unless `whole`, an array's first item stands for all the others."""
    character = cursor.next_character()
    if character == "{":
        return _object([(key, cursor.take_value()) for key in cursor.members()])
    if character != "[":
        return cursor.take_value()
    items: list[Any] = []
    for _ in cursor.members():
        item = cursor.take_value()
        items.append(item if whole or not items else items[0])
    return items


def _array(cursor: _Cursor) -> Iterator[Record]:
    for _ in cursor.members():
        yield _take_row(cursor, *cursor.peek_value())


def _take_row(cursor: _Cursor, value: Any, end: int) -> Record:
    if isinstance(value, list) and value and all(map(is_message, value)):
        value = {"messages": value}
    if not isinstance(value, dict):
        raise InputError(
            f"{cursor.name}:{cursor.line}: a row must be an object, such as "
            f'{{"prompt": ..., "response": ...}} or {{"text": ...}}; this is {cursor.text[cursor.at : end][:40]}'
        )
    record = Record(value, cursor.name, cursor.line)
    cursor.move(end)
    return record
