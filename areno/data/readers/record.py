"""A row as its file has it, and the limits that every reader holds it to."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple, TextIO

from areno.errors import InputError

MAX_ROW_CHARACTERS = 16_000_000
MAX_DEPTH = 64
MAX_MESSAGES = 5000
TOO_LARGE = f"the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters. Split it into several."
TOO_DEEP = f"the row nests deeper than the limit of {MAX_DEPTH} levels."

Known = Callable[[Sequence[str]], int]
"""Counts the names of columns that we could use. That tells a header from a title, and a row from a wrapper."""
Opener = Callable[[], AbstractContextManager[TextIO]]
"""Opens a file at its start, as often as a reader needs."""


class Record(NamedTuple):
    values: dict[str, Any]
    file: str
    line: int
    """Where the row starts; in data that is stored by column, its number. Counted from 1."""
    notes: tuple[str, ...] = ()
    """What the user should know of how the row was read."""


@contextmanager
def located(where: str) -> Iterator[None]:
    """Puts a place in front of the message of any `InputError` inside."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"{where}: {error}") from None


def without_fillers(value: Any, depth: int = 0) -> Any:
    """A column's objects all get the same keys, so a tool call gains the arguments of every other, as nulls."""
    if isinstance(value, dict):
        kept = {key: item for key, item in value.items() if item is not None or not depth or key == "content"}
        return {key: without_fillers(item, depth + 1) for key, item in kept.items()}
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return [without_fillers(item, depth + 1) for item in value]
    return value
