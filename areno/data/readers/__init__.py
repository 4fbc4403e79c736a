"""From a recipe's source to records, one row at a time and with no value retyped."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from areno.data.readers.columnar import read_columnar, undecoded
from areno.data.readers.files import FORMATS, DataFile, check_files, data_files, files_of, format_of
from areno.data.readers.json import read_json
from areno.data.readers.record import Known, Record, without_fillers
from areno.data.readers.table import is_table, read_table
from areno.data.readers.text import read_text, starts_with_json
from areno.data.readers.workbook import read_workbook
from areno.errors import InputError
from areno.recipe.schema import Source
from areno.textfile import WESTERN, encoding_of, open_bytes, open_text

__all__ = ["check_files", "data_files", "files_of", "hub_dataset", "read_source"]

_TEXT_READERS = {"json": read_json, "table": read_table, "text": read_text}


def read_source(source: Source, known: Known) -> Iterator[Record]:
    if source.hub:
        for number, values in enumerate(undecoded(hub_dataset(source)), 1):
            yield Record(without_fillers(values), source.hub, number)
    for file in data_files(source):
        kind = format_of(file.content) or _kind_of_unnamed(file)
        if kind in ("parquet", "arrow"):
            yield from read_columnar(file, kind)
        elif kind == "workbook":
            yield from read_workbook(file, known)
        else:
            yield from _read_as_text(file, kind, source.encoding, known)


def _read_as_text(file: DataFile, kind: str | None, named_encoding: str | None, known: Known) -> Iterator[Record]:
    encoding = named_encoding or encoding_of(file.content)
    opener = partial(open_text, file.content, encoding)
    if kind in ("text", None):  # Excel saves tab-separated sheets as .txt, and Notepad adds .txt to any name
        kind = "json" if starts_with_json(opener) else "table" if is_table(opener, known) else kind
    if kind not in _TEXT_READERS:
        raise _unknown_kind(file)
    records = _TEXT_READERS[kind](opener, file.name, known)
    if encoding == WESTERN and not named_encoding:  # a note is kept in the token cache, and so is told at every start
        records = (record._replace(notes=("read as Windows-1252, since they are not UTF-8",)) for record in records)
    yield from records


def _kind_of_unnamed(file: DataFile) -> str | None:
    """Of a file whose suffix says nothing. None if it may yet be a table."""
    with open_bytes(file.content) as stream:
        head = stream.read(256)
    if head.startswith(b"PAR1"):
        return "parquet"
    if head.lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n").startswith((b"{", b"[")):
        return "json"
    if "." in file.content.name.removesuffix(".gz"):
        raise _unknown_kind(file)
    return None


def _unknown_kind(file: DataFile) -> InputError:
    return InputError(
        f"{file.name}: not a known kind of data file ({', '.join(FORMATS)}). Rename, convert or unpack it."
    )


def hub_dataset(source: Source) -> Any:
    try:
        import datasets
    except ImportError:
        raise InputError(f"{source.hub}: hub data sets need the `datasets` package: pip install datasets") from None
    try:
        return datasets.load_dataset(source.hub, source.subset, split=source.split)
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f"{source.hub}: this hub data set cannot be loaded: {error}") from None
