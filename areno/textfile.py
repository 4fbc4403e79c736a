"""Opening text as editors and spreadsheets save it: in any common encoding, with any line ends, gzipped or not."""

import codecs
import gzip
import io
import logging
import re
import unicodedata
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TextIO, cast

from areno.errors import InputError

log = logging.getLogger(__name__)

_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16, whose mark it begins with
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
]
_BLOCK = 1 << 20
_UTF8_CHARACTER = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|[\xf0-\xf4][\x80-\xbf]{3}")
# Western languages have accents here and there. Whole words of them are another script in another code page.
_NOT_WESTERN = re.compile(rb"[\xc0-\xff]{4}|[\x80-\xff]{8}|[\x81\x8d\x8f\x90\x9d]")


def plain_name(name: object) -> str:
    """A key, column or role name without what typing varies: letter case, spaces, hyphens, invisible characters."""
    visible = "".join(c for c in unicodedata.normalize("NFKC", str(name)) if unicodedata.category(c) != "Cf")
    return re.sub(r"[\s-]+", "_", visible.strip()).casefold()


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """The file's content, unzipped if it is gzipped, whatever its name."""
    try:
        with path.open("rb") as file:
            yield cast(IO[bytes], gzip.GzipFile(fileobj=file)) if file.peek(2)[:2] == b"\x1f\x8b" else file
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path}: the gzip data is damaged or cut short ({error}). Copy the file again.") from None
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror or error}.") from None


@contextmanager
def open_text(path: Path, encoding: str) -> Iterator[TextIO]:
    """The file's text, with every kind of line end read as a newline."""
    with open_bytes(path) as file:
        try:
            yield io.TextIOWrapper(file, encoding)
        except UnicodeError:
            raise InputError(
                f"{path}:{_first_undecodable_line(path, encoding)}: not valid {encoding}. Save the file as UTF-8."
            ) from None


def detect_encoding(path: Path) -> str:
    """A Unicode encoding or Windows-1252. Refuses a file that is neither, rather than read it as nonsense."""
    with open_bytes(path) as file:
        head = file.read(4096)
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    if b"\0" in head:
        return _wide_encoding(path, head)
    if not (line := _first_undecodable_line(path, "utf-8")):
        return "utf-8"

    stray = paired = 0
    with open_bytes(path) as file:
        while block := file.read(_BLOCK):
            rest, count = _UTF8_CHARACTER.subn(b" ", block)
            paired, stray = paired + count, stray + len(re.findall(rb"[\x80-\xff]", rest))
            if _NOT_WESTERN.search(rest):
                raise InputError(
                    f"{path}:{line}: neither UTF-8 nor Windows-1252. Save the file as UTF-8, or name a data file's "
                    "encoding in the recipe: `{path: ..., encoding: cp1251}`."
                )
    if paired * 50 > stray:  # in Windows-1252 such pairs are rare accidents
        raise InputError(f"{path}:{line}: not UTF-8, though other parts of the file are. Mend this line.")
    log.warning(f"{path}:{line}: not UTF-8, so the file is read as Windows-1252.")
    return "cp1252"


def _wide_encoding(path: Path, head: bytes) -> str:
    """Without a byte-order mark, UTF-16 shows in the zero bytes of its ASCII characters."""
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > max(4 * min(even, odd), len(head) // 20):
        return "utf-16-be" if even > odd else "utf-16-le"
    line = head.count(b"\n", 0, head.index(0)) + 1
    raise InputError(f"{path}:{line}: holds a zero byte, which text does not. Remove it, or save the file as UTF-8.")


def _first_undecodable_line(path: Path, encoding: str) -> int:
    """0 if there is none."""
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    with open_bytes(path) as file:
        try:
            while block := file.read(_BLOCK):
                line += decoder.decode(block).count("\n")
            decoder.decode(b"", final=True)
        except UnicodeError as error:
            before = error.object[: error.start] if isinstance(error, UnicodeDecodeError) else b""
            return line + before.count(b"\n")
    return 0
