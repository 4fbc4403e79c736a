"""Opening text as editors and spreadsheets save it: in any common encoding, with any line ends, compressed or not."""

import codecs
import io
import logging
import os
import re
import unicodedata
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO, TextIO

from areno.errors import InputError

log = logging.getLogger(__name__)

File = Path | zipfile.Path

WESTERN = "cp1252"

_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", WESTERN]
_DAMAGE = ("OSError", "BadGzipFile", "BadZipFile", "EOFError", "LZMAError", "ZstdError", "IsalError", "error")
"""What the decompressors raise, by name, because they share no class and differ from platform to platform."""
_REMEDY = "save the file as UTF-8, or name a data file's encoding in the recipe: `{path: ..., encoding: cp1251}`."
_BLOCK = 1 << 16


def plain_name(name: object) -> str:
    """A key, column or role name without what typing varies: letter case, spaces, hyphens, invisible characters."""
    visible = "".join(c for c in unicodedata.normalize("NFKC", str(name)) if unicodedata.category(c) != "Cf")
    return re.sub(r"[\s-]+", "_", visible.strip()).casefold()


@contextmanager
def open_bytes(path: File) -> Iterator[IO[bytes]]:
    """The file's content, decompressed."""
    from xopen import xopen

    try:
        with path.open("rb") as file:
            # Given no name, xopen goes by the content. A browser may unpack a download and leave its name as it was.
            nameless = os.fdopen(file.fileno(), "rb", closefd=False) if isinstance(path, Path) else file
            with xopen(nameless, "rb", threads=0) as content:
                yield content
    except Exception as error:
        if isinstance(error, OSError) and error.strerror:
            raise InputError(f"{path}: cannot be read: {error.strerror}.") from None
        if type(error).__name__ in _DAMAGE:
            raise InputError(f"{path}: the data is damaged or cut short ({error}). Copy the file again.") from None
        raise


@contextmanager
def open_text(path: File, encoding: str | None = None) -> Iterator[TextIO]:
    """The file's text, with every kind of line end read as a newline."""
    encoding = encoding or encoding_of(path)
    with open_bytes(path) as file:
        try:
            yield io.TextIOWrapper(file, encoding)
        except UnicodeError:
            raise _undecodable(path, encoding) from None


def encoding_of(path: File) -> str:
    """One of the documented encodings, judged by the first part of the file that goes beyond ASCII."""
    from chardet import detect

    with open_bytes(path) as file:
        head = file.read(_BLOCK)
        blocks = chain([head], iter(partial(file.read, _BLOCK), b""))
        sample = next((block + file.read(_BLOCK) for block in blocks if not block.isascii()), head)
    found = detect(sample, include_encodings=_ENCODINGS, no_match_encoding=None, compat_names=False)["encoding"]
    if found == WESTERN:
        words = " ".join(word for word in sample.decode(WESTERN).split() if not word.isascii())[:60]
        log.warning(f"{path} is not UTF-8, and is read as Windows-1252: {words!r}. If that is wrong, {_REMEDY}")
    return found or "utf-8"


def _undecodable(path: File, encoding: str) -> InputError:
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    with open_bytes(path) as file:
        try:
            while block := file.read(_BLOCK):
                line += decoder.decode(block).count("\n")
        except UnicodeError as error:
            line += error.object.count(b"\n", 0, error.start) if isinstance(error, UnicodeDecodeError) else 0
    return InputError(f"{path}:{line}: not valid {encoding.removesuffix('-sig')}. Mend this line, {_REMEDY}")
