"""CSV and its kin, as spreadsheets save them. Every cell stays a string."""

import csv
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple, TextIO

from areno.data.readers.record import MAX_ROW_CHARACTERS, TOO_LARGE, Known, Opener, Record
from areno.errors import InputError
from areno.textfile import plain_name

LINES_SEARCHED = 30
_HEADER_CHARACTERS = 1 << 18
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_SENTENCE = re.compile(r"[,;] (and|or|but) |[.!:]$")

Rows = Iterable[tuple[int, list[str]]]
"""Each row's line and cells."""


class Header(NamedTuple):
    line: int
    names: list[str]
    dialect: dict[str, Any]

    @classmethod
    def of(cls, line: int, cells: list[str], dialect: dict[str, Any]) -> "Header":
        names = [cell.strip() for cell in cells]
        while names and not names[-1]:
            names.pop()
        return cls(line, names, dialect)

    def fits(self, cells: list[str], known: Known) -> bool:
        """A row may end early, but not before a column that is used."""
        return not any(map(str.strip, cells[len(self.names) :])) and not known(self.names[len(cells) :])


def read_table(opener: Opener, name: str, known: Known) -> Iterator[Record]:
    with opener() as file:
        head = [line[:_HEADER_CHARACTERS] for line in islice(_lines(file, name), LINES_SEARCHED)]
    if not (header := best_header(list(_possible_headers(head)), known)):
        return
    if header.dialect["delimiter"] == "\t" and not _quotes_balance(opener, name, header):
        header.dialect["quoting"] = csv.QUOTE_NONE  # many TSV writers never quote, and a cell may start with "
    with opener() as file:
        yield from records(_rows(file, name, header), header, name, known)


def records(rows: Rows, header: Header, name: str, known: Known) -> Iterator[Record]:
    names = header.names
    if twice := next((column for column in names if column and names.count(column) > 1), None):
        raise InputError(f"{name}:{header.line}: two columns are named {twice!r}. Rename one.")
    for line, cells in rows:
        if _is_no_row(cells, names):
            continue
        if not header.fits(cells, known):
            raise InputError(
                f"{name}:{line}: {len(cells)} cell(s), but the header has {len(names)}: {cells[0][:40]!r}... "
                f'Put "quotes" around text that holds {header.dialect["delimiter"]!r} or a line break, '
                "or remove the line if it is no row."
            )
        yield Record({column: cell for column, cell in zip(names, cells, strict=False) if column}, name, line)


def is_table(opener: Opener, known: Known) -> bool:
    """Whether a file that may be prose starts with a header: "Input, output, and errors" is none."""
    with opener() as file:
        head = file.read(_HEADER_CHARACTERS).split("\n")
    first = head[0].strip()
    delimiter = next((one for one in "\t,;" if known([cell.strip(' "') for cell in first.split(one)]) >= 2), None)
    if delimiter in (None, "\t") or f"{delimiter} " not in first:
        return delimiter is not None
    # With a space after each comma, the line could be either. In a table, the lines below agree with it.
    header, fitting = Header.of(1, first.split(delimiter), {}), []
    with suppress(csv.Error):
        rows = csv.reader(head[1:], delimiter=delimiter, skipinitialspace=True)
        fitting = [header.fits(cells, known) for cells in rows if not _is_no_row(cells, header.names)]
    if not fitting or _SENTENCE.search(first):
        return False
    return all(fitting) or (known(header.names) == len(header.names) and sum(fitting) > len(fitting) / 2)


def _is_no_row(cells: list[str], names: list[str]) -> bool:
    return not any(map(str.strip, cells)) or _repeats(cells, names) or _is_fence(cells)


def _is_fence(cells: list[str]) -> bool:
    """A table from a chatbot stands in a code block."""
    return len(cells) == 1 and cells[0].strip() == "```"


def _repeats(cells: list[str], names: list[str]) -> bool:
    """Joined files carry their headers along."""
    if not cells[0].strip().endswith(names[0]) or any(len(cell) > _HEADER_CHARACTERS for cell in cells):
        return False
    return [plain_name(cell) for cell in cells if cell.strip()] == [plain_name(column) for column in names if column]


def _lines(file: TextIO, name: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise InputError(f"{name}:{number}: {TOO_LARGE}")
        if "\0" in line:
            raise InputError(f"{name}:{number}: the line holds a zero byte. Remove it.")
        yield line.removesuffix("\x1a")


def _possible_headers(head: list[str]) -> Iterator[Header]:
    """Each line, split by each delimiter."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    declared = re.fullmatch(r'"?sep=(.)"?\s*', head[0], re.IGNORECASE) if head else None
    for number, text in enumerate(head, 1):
        if not text.strip() or (declared and number == 1):
            continue
        for delimiter in declared[1] if declared else _DELIMITERS:
            padded = text.count(f"{delimiter} ") == text.count(delimiter) > 0
            dialect: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": padded}
            cells = next(csv.reader([text], **dialect), [])
            if delimiter not in text:  # one column, in which spreadsheets leave other delimiters unquoted
                dialect["delimiter"] = _NO_DELIMITER
            yield Header.of(number, cells, dialect)


def best_header(candidates: list[Header], known: Known) -> Header | None:
    """The first line with the most known names; failing that, the first that has several cells."""

    def merit(header: Header) -> tuple[int, bool, int, int]:
        return min(known(header.names), 2), sum(map(bool, header.names)) > 1, -header.line, len(header.names)

    if not (best := max((header for header in candidates if header.names), key=merit, default=None)):
        return None
    # The words in a row may happen to be names too. A line above it that is as wide, and has one, is no title.
    alike = (header for header in candidates if (header.dialect, len(header.names)) == (best.dialect, len(best.names)))
    return next((header for header in alike if known(header.names)), best)


def _rows(file: TextIO, name: str, header: Header) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(islice(_lines(file, name), header.line, None), strict=True, **header.dialect)
    line = header.line + 1
    try:
        for cells in reader:
            yield line, cells
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        problem = 'a "quote" is not closed, or text follows it. Inside a quoted cell, write each " twice.'
        raise InputError(f"{name}:{line}: {TOO_LARGE if 'limit' in str(error) else problem}") from None


def _quotes_balance(opener: Opener, name: str, header: Header) -> bool:
    """False only if quoting fails and every line is a whole row without it."""
    try:
        with opener() as file:
            for _ in _rows(file, name, header):
                pass
    except InputError:
        with opener() as file:
            lines = islice(_lines(file, name), header.line, None)
            return any(line.strip() and line.count("\t") + 1 < len(header.names) for line in lines)
    return True
