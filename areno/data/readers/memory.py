"""Rows in memory, written as JSON Lines. From there on they are read like any file's, and the run can keep them."""

import datetime
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any
from uuid import UUID

from areno.data.images.pixels import as_data_uri
from areno.data.readers.record import without_fillers
from areno.errors import InputError


def write_rows(rows: Any, argument: str, path: Path) -> None:
    """A row's number, counted from 1, is its line. `argument` names the rows in messages."""
    # Half a character is written as JSON's escape for it, and is then refused as it is in a file.
    with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
        for number, row in enumerate(_each_row(rows, argument), 1):
            try:
                file.write(json.dumps(row, ensure_ascii=False, default=_plain) + "\n")
            except (TypeError, ValueError, RecursionError) as error:
                raise InputError(f"{argument}:{number}: {error}. Give text, numbers, lists and dicts.") from None


def _each_row(rows: Any, argument: str) -> Iterator[Any]:
    if hasattr(rows, "itertuples"):  # pandas
        if rows.columns.has_duplicates:
            twice = rows.columns[rows.columns.duplicated()][0]
            raise InputError(f"{argument}: two columns are named {twice!r}. Rename one.")
        return iter(rows.astype(object).where(rows.notna(), None).to_dict("records"))
    if isinstance(rows, str | bytes | os.PathLike):
        raise InputError(f"{argument} takes rows, not a name. Name a file in the recipe, under `data`.")
    if isinstance(rows, Mapping) or not isinstance(rows, Iterable):
        raise InputError(
            f"{argument} takes a list of dicts, a DataFrame or one split of a data set, not a {type(rows).__name__}."
        )
    return map(without_fillers, rows.with_format(None)) if hasattr(rows, "with_format") else iter(rows)


def _plain(value: Any) -> Any:
    """What JSON has no form for."""
    if hasattr(value, "tolist"):  # of numpy or torch. pandas has a Parquet file's lists as arrays
        return without_fillers(value.tolist())
    if hasattr(value, "getexif"):  # of pillow
        return as_data_uri(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta | Decimal | UUID | os.PathLike):
        return str(value)
    raise TypeError(f"the row holds a value of type {type(value).__name__}")
