"""JSON and JSON Lines, streamed. The content decides which a file is, since names often lie."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, TextIO

from areno.data.readers.record import MAX_DEPTH, MAX_ROW_CHARACTERS, TOO_DEEP, TOO_LARGE, Known, Record, located
from areno.errors import InputError
from areno.textfile import plain_name

# What may stand between rows: commas, comments, a chatbot's code fence, and what joined or DOS files leave behind.
_BETWEEN_ROWS = re.compile(r"(?:[\s,\ufeff\x1a\x1e]+|(?://|#|```)[^\n]*)*")
_MESSAGE_KEYS = {"role", "from"}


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


def read_json(file: TextIO, name: str, known: Known) -> Iterator[Record]:
    """Reads objects that follow one another, stand in an array, or stand in the one array of a wrapping object."""
    cursor, first = _Cursor(file, name), True
    while character := cursor.next_character():
        if character == "[":
            yield from _array(cursor)
        else:
            value, end = cursor.peek_value()
            if first and (start := _wrapped_rows(value, cursor.text, cursor.at, end, known)):
                cursor.move(start)
                yield from _array(cursor)
                cursor.move(end)
            else:
                yield _take_row(cursor, value, end)
        first = False


def _array(cursor: _Cursor) -> Iterator[Record]:
    line = cursor.line
    cursor.move(cursor.at + 1)
    while (character := cursor.next_character()) != "]":
        if not character:
            raise InputError(f"{cursor.name}:{line}: this array has no closing ]. Is the file cut short?")
        yield _take_row(cursor, *cursor.peek_value())
    cursor.move(cursor.at + 1)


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


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and (
        not _MESSAGE_KEYS.isdisjoint(value) or not _MESSAGE_KEYS.isdisjoint(map(plain_name, value))
    )


def _wrapped_rows(value: Any, text: str, start: int, end: int, known: Known) -> int | None:
    """Where the array starts, if the whole file is something like {"version": 1, "data": [rows]}."""
    if not isinstance(value, dict) or text[end:].strip():
        return None
    arrays = [key for key, rows in value.items() if isinstance(rows, list) and rows and isinstance(rows[0], dict)]
    if len(arrays) != 1 or is_message(value[arrays[0]][0]) or known([key for key in value if key != arrays[0]]):
        return None
    for match in re.compile(rf'"{re.escape(arrays[0])}"\s*:\s*(?=\[)').finditer(text, start, end):
        if len(decode(text, match.end())[0]) == len(value[arrays[0]]):
            return match.end()
    return None
