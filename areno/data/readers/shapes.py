"""What a JSON object is when it is a whole file: one row, a wrapper around the rows, or a table stored by column."""

from typing import Any

from areno.data.readers.record import Known
from areno.errors import InputError
from areno.textfile import plain_name

_MESSAGE_KEYS = {"role", "from"}


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and (
        not _MESSAGE_KEYS.isdisjoint(value) or not _MESSAGE_KEYS.isdisjoint(map(plain_name, value))
    )


def wrapped_key(value: dict[str, Any], known: Known) -> str | None:
    """The key of the rows, in something like {"version": 1, "data": [rows]}."""
    keys = [key for key, rows in value.items() if isinstance(rows, list) and rows and _is_plain_object(rows[0])]
    if len(keys) > 1 and all(_is_indexed_row(key, value[key][0], known) for key in keys) and not known(list(value)):
        raise InputError(f"{' and '.join(map(repr, keys))} each hold rows. Save each in a file of its own.")
    return keys[0] if len(keys) == 1 and not known([key for key in value if key != keys[0]]) else None


def _is_plain_object(value: Any) -> bool:
    return isinstance(value, dict) and not is_message(value)


def rows_by_column(value: dict[str, Any], known: Known) -> list[dict[str, Any]] | None:
    """The rows of an object of lists, or of what pandas' `to_json` writes. None if the object is itself a row."""
    if value.keys() - {"index"} == {"columns", "data"} and all(isinstance(part, list) for part in value.values()):
        return _split(value["columns"], value["data"])
    if all(_is_indexed_row(key, row, known) for key, row in value.items()):
        return list(value.values())

    columns = {key: _cells(cells) for key, cells in value.items() if _is_column(key, cells)}
    # One system prompt may stand for all rows.
    used = [key for key in value if known([key]) and not plain_name(key).startswith("system")] or list(value)
    if not all(key in columns for key in used):
        return None
    index = columns[used[0]].keys()
    if uneven := next((key for key in used if columns[key].keys() != index), None):
        if any(columns[key] and not any(map(str.isdecimal, columns[key])) for key in used):
            return None  # such as an answer that is to be learnt as JSON
        raise InputError(
            f"{used[0]!r} has {len(index):,} entries and {uneven!r} has {len(columns[uneven]):,}, which do not pair "
            "up as rows. Complete the columns or, if this object is one row, put [ and ] around it."
        )
    columns = {key: cells for key, cells in columns.items() if cells.keys() == index}
    return [value | {key: cells[label] for key, cells in columns.items()} for label in index]


def _split(names: list[Any], rows: list[Any]) -> list[dict[str, Any]]:
    """`orient="split"`."""
    if len(set(map(str, names))) < len(names):
        raise InputError("two of its `columns` have the same name. Rename one.")
    for number, cells in enumerate(rows, 1):
        if not isinstance(cells, list) or len(cells) != len(names):
            raise InputError(f"row {number} of `data` is not a list with a cell for each of the `columns`.")
    return [dict(zip(map(str, names), cells, strict=True)) for cells in rows]


def _is_indexed_row(key: str, value: Any, known: Known) -> bool:
    """`orient="index"`, or rows under their ids."""
    return isinstance(value, dict) and not known([key]) and (key.isdecimal() or known(list(value)) > 0)


def _is_column(key: str, value: Any) -> bool:
    """A row has lists and objects of its own: a conversation, a message, token ids."""
    if isinstance(value, list):
        return not value or not (is_message(value[0]) or (key == "input_ids" and isinstance(value[0], int)))
    return _is_plain_object(value)


def _cells(column: list[Any] | dict[str, Any]) -> dict[str, Any]:
    """By the labels of their rows."""
    return column if isinstance(column, dict) else {str(number): cell for number, cell in enumerate(column)}
