"""From a recipe's source to records, one row at a time and with no value retyped."""

import glob
from collections.abc import Iterator
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from areno.data.readers.json import read_json
from areno.data.readers.record import Known, Record, without_fillers
from areno.data.readers.table import Opener, read_table
from areno.errors import InputError
from areno.recipe.from_python import GivenRows
from areno.recipe.schema import Source
from areno.textfile import detect_encoding, open_bytes, open_text

FORMATS = {
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "json"),
    **dict.fromkeys([".csv", ".tsv", ".tab"], "table"),
    **dict.fromkeys([".txt", ".text", ".md"], "text"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
}
DOCUMENT_CHARACTERS = 1_000_000
"""A longer text file is read as several documents, so that memory stays small."""


def format_of(path: Path) -> str | None:
    return FORMATS.get(Path(path.name.lower().removesuffix(".gz")).suffix)


def files_of(source: Source) -> list[Path]:
    """The source's files, sorted by name; none for a hub data set."""
    if isinstance(source, GivenRows):
        return [source.draft]
    if source.path is None:
        return []
    path = Path(source.path)
    if path.is_file():
        return [path]
    if path.is_dir():
        files = [file for file in path.iterdir() if format_of(file) and not _is_aside(file)]
    else:
        # Brackets and stars in the name of a folder that exists are no pattern.
        root = next(parent for parent in path.parents if parent.is_dir())
        files = [root / name for name in glob.glob(str(path.relative_to(root)), root_dir=root, recursive=True)]  # noqa: PTH207
    if files := sorted(file for file in files if file.is_file()):
        return files
    if path.is_dir():
        raise InputError(f"{path}: this folder holds no data file ({', '.join(FORMATS)}).")
    near = get_close_matches(path.name, [file.name for file in path.parent.glob("*")], n=1)
    hint = f"Did you mean {near[0]}?" if near else "A path in a recipe is relative to the recipe's folder."
    if not path.suffix and not near:
        hint += " For a data set on the hub, write `{hub: owner/name}`."
    raise InputError(f"{path}: no such file. {hint}")


def name_of(source: Source, path: Path) -> str:
    """What messages call one of the source's files."""
    return source.argument if isinstance(source, GivenRows) else str(path)


def _is_aside(file: Path) -> bool:
    return file.name.lower().startswith((".", "~$", "readme", "license"))


def read_source(source: Source, known: Known) -> Iterator[Record]:
    if source.hub:
        for number, values in enumerate(hub_dataset(source), 1):
            yield Record(without_fillers(values), source.hub, number)
    for path in files_of(source):
        kind, name = format_of(path) or _sniff(path), name_of(source, path)
        if kind == "parquet":
            yield from _read_parquet(path)
            continue
        opener = partial(open_text, path, source.encoding or detect_encoding(path))
        if kind == "text":
            kind = _kind_of_text(opener, known)
        if kind == "table":
            yield from read_table(opener, name, known)
        else:
            with opener() as file:
                yield from read_json(file, name, known) if kind == "json" else _read_text(file, name)


def _sniff(path: Path) -> str:
    with open_bytes(path) as file:
        head = file.read(256)
    if head.startswith(b"PAR1"):
        return "parquet"
    if head.lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n").startswith((b"{", b"[")):
        return "json"
    remedy = "Save the sheet as CSV UTF-8." if path.suffix.lower() in (".xlsx", ".xls", ".ods") else ""
    raise InputError(f"{path}: not a known kind of data file ({', '.join(FORMATS)}). {remedy}".strip())


def _kind_of_text(opener: Opener, known: Known) -> str:
    """Excel saves tab-separated sheets as .txt, and Notepad adds .txt to any name."""
    with opener() as file:
        first = file.readline(1 << 20).strip()
    if first.startswith(('{"', '[{"')) and first.endswith(("}", "]")):
        return "json"
    return "table" if any(known(first.split(delimiter)) >= 2 for delimiter in "\t,;") else "text"


def _read_text(file: TextIO, name: str) -> Iterator[Record]:
    line, text = 1, ""
    while more := file.read(DOCUMENT_CHARACTERS):
        text += more
        end = len(text) if len(more) < DOCUMENT_CHARACTERS else _last_break(text)
        yield Record({"text": text[:end]}, name, line)
        line, text = line + text.count("\n", 0, end), text[end:]
    if text:
        yield Record({"text": text}, name, line)


def _last_break(text: str) -> int:
    ends = (text.rfind(gap, len(text) // 2) + len(gap) for gap in ("\n\n", "\n", " ") if gap in text[len(text) // 2 :])
    return next(ends, len(text))


def _read_parquet(path: Path) -> Iterator[Record]:
    import pyarrow
    from pyarrow import parquet

    try:
        with open_bytes(path) as file:
            batches = parquet.ParquetFile(file).iter_batches(batch_size=256)
            for number, values in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
                yield Record(without_fillers(values), str(path), number)
    except pyarrow.ArrowException as error:
        raise InputError(f"{path}: not a whole Parquet file: {error}") from None


def hub_dataset(source: Source) -> Any:
    try:
        import datasets
    except ImportError:
        raise InputError(f"{source.hub}: hub data sets need the `datasets` package: pip install datasets") from None
    try:
        return datasets.load_dataset(source.hub, source.subset, split=source.split)
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f"{source.hub}: this hub data set cannot be loaded: {error}") from None
