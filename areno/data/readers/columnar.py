"""Parquet and Arrow files."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from areno.data.readers.files import DataFile
from areno.data.readers.record import Record, without_fillers
from areno.errors import InputError
from areno.textfile import open_bytes

_ROWS_AT_ONCE = 256
_FILES_AT_ONCE = 16
"""Rows, where they hold images."""


def undecoded(dataset: Any) -> Any:
    """The rows of a `datasets.Dataset`, with each image as the {bytes, path} that it is stored as."""
    has_files = re.search(r"\b(Image|Audio|Video)\(", repr(getattr(dataset, "features", None)))
    return dataset.to_iterable_dataset().decode(False) if has_files else dataset


def read_columnar(file: DataFile, kind: str) -> Iterator[Record]:
    import pyarrow

    with open_bytes(file.content) as stream:
        try:
            rows = (row for batch in _batches(stream, kind) for row in _rows(batch))
            for number, values in enumerate(rows, 1):
                yield Record(values, file.name, number)
        except (pyarrow.ArrowException, OSError, json.JSONDecodeError) as error:
            raise InputError(f"{file.name}: not a whole {kind.capitalize()} file: {error}") from None


def _batches(stream: IO[bytes], kind: str) -> Iterator[Any]:
    from pyarrow import ipc, parquet

    if kind == "parquet":
        file = parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)  # not a whole row group at a time
        return file.iter_batches(batch_size=_FILES_AT_ONCE if "binary" in str(file.schema_arrow) else _ROWS_AT_ONCE)
    # Arrow has two forms: pandas and Polars write the one with a mark and an index, and `datasets` the bare stream.
    is_marked = stream.read(6) == b"ARROW1"
    stream.seek(0)
    if not is_marked:
        return iter(ipc.open_stream(stream))
    reader = ipc.open_file(stream)
    return map(reader.get_batch, range(reader.num_record_batches))


def _rows(batch: Any) -> Iterator[dict[str, Any]]:
    spelt = {field.name: field.type for field in batch.schema if "arrow.json" in str(field.type)}
    for start in range(0, len(batch), _ROWS_AT_ONCE):
        for row in map(without_fillers, batch.slice(start, _ROWS_AT_ONCE).to_pylist()):
            # A whole cell that spells an object or an array stays text, as it does in any other kind of file.
            nested = (name for name in spelt if not (isinstance(row[name], str) and row[name].startswith(("[", "{"))))
            yield row | {name: _parsed(row[name], spelt[name]) for name in nested}


def _parsed(value: Any, kind: Any) -> Any:
    """`datasets` stores what differs in type from row to row, such as messages with tool calls, as JSON text."""
    if isinstance(value, dict):
        return {key: _parsed(item, kind[key].type) for key, item in value.items()}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_parsed(item, kind.value_type) for item in value]
    return json.loads(value) if value and getattr(kind, "extension_name", "") == "arrow.json" else value
