"""CSV and its kin, as spreadsheets save them. Every cell stays a string."""

import csv
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from itertools import islice
from typing import Any, NamedTuple, TextIO

from areno.data.readers.record import MAX_ROW_CHARACTERS, TOO_LARGE, Known, Record
from areno.errors import InputError
from areno.textfile import plain_name

Opener = Callable[[], AbstractContextManager[TextIO]]

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_LINES_SEARCHED = 30


class _Header(NamedTuple):
    line: int
    names: list[str]
    dialect: dict[str, Any]


def read_table(opener: Opener, name: str, known: Known) -> Iterator[Record]:
    with opener() as file:
        head = list(islice(_lines(file, name), _LINES_SEARCHED))
    if not (header := _find_header(head, known)):
        return
    if header.dialect["delimiter"] == "\t" and not _quotes_balance(opener, name, header):
        header.dialect["quoting"] = csv.QUOTE_NONE  # many TSV writers never quote, and a cell may start with "

    names = header.names
    if twice := next((column for column in names if column and names.count(column) > 1), None):
        raise InputError(f"{name}:{header.line}: two columns are named {twice!r}. Rename one.")
    with opener() as file:
        for line, cells in _rows(file, name, header):
            if not any(map(str.strip, cells)) or _repeats(cells, names) or _is_fence(cells):
                continue
            if any(map(str.strip, cells[len(names) :])) or known(names[len(cells) :]):
                raise InputError(
                    f"{name}:{line}: {len(cells)} cell(s), but the header has {len(names)}: {cells[0][:40]!r}... "
                    f'Put "quotes" around text that holds {header.dialect["delimiter"]!r} or a line break, '
                    "or remove the line if it is no row."
                )
            yield Record({column: cell for column, cell in zip(names, cells, strict=False) if column}, name, line)


def _is_fence(cells: list[str]) -> bool:
    """A table from a chatbot stands in a code block."""
    return len(cells) == 1 and cells[0].strip() == "```"


def _repeats(cells: list[str], names: list[str]) -> bool:
    """Joined files carry their headers along."""
    if not cells[0].strip().endswith(names[0]):
        return False
    return [plain_name(cell) for cell in cells if cell.strip()] == [plain_name(column) for column in names if column]


def _lines(file: TextIO, name: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise InputError(f"{name}:{number}: {TOO_LARGE}")
        if "\0" in line:
            raise InputError(f"{name}:{number}: the line holds a zero byte. Remove it.")
        yield line.removesuffix("\x1a")


def _find_header(head: list[str], known: Known) -> _Header | None:
    """The first line with the most known names under any delimiter; failing that, the first that has several cells."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    declared = re.fullmatch(r'"?sep=(.)"?\s*', head[0], re.IGNORECASE) if head else None
    candidates = []
    for number, text in enumerate(head, 1):
        if not text.strip() or (declared and number == 1):
            continue
        for delimiter in declared[1] if declared else _DELIMITERS:
            padded = text.count(f"{delimiter} ") == text.count(delimiter) > 0
            dialect: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": padded}
            names = [cell.strip() for cell in next(csv.reader([text], **dialect), [])]
            while names and not names[-1]:
                names.pop()
            if delimiter not in text:  # one column, in which spreadsheets leave other delimiters unquoted
                dialect["delimiter"] = _NO_DELIMITER
            candidates.append(_Header(number, names, dialect))

    def merit(header: _Header) -> tuple[int, bool, int, int]:
        return min(known(header.names), 2), sum(map(bool, header.names)) > 1, -header.line, len(header.names)

    if not (best := max((header for header in candidates if header.names), key=merit, default=None)):
        return None
    # The words in a row may happen to be names too. A line above it that is as wide, and has one, is no title.
    alike = (header for header in candidates if (header.dialect, len(header.names)) == (best.dialect, len(best.names)))
    return next((header for header in alike if known(header.names)), best)


def _rows(file: TextIO, name: str, header: _Header) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(islice(_lines(file, name), header.line, None), strict=True, **header.dialect)
    line = header.line + 1
    try:
        for cells in reader:
            yield line, cells
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        problem = 'a "quote" is not closed, or text follows it. Inside a quoted cell, write each " twice.'
        raise InputError(f"{name}:{line}: {TOO_LARGE if 'limit' in str(error) else problem}") from None


def _quotes_balance(opener: Opener, name: str, header: _Header) -> bool:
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
