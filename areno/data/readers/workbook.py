"""One sheet of an Excel or OpenDocument workbook, read as the same table in CSV would be."""

import logging
from collections.abc import Iterator
from typing import Any

from areno.data.readers.files import DataFile
from areno.data.readers.record import Known, Record
from areno.data.readers.table import LINES_SEARCHED, Header, best_header, records
from areno.errors import InputError
from areno.textfile import open_bytes

log = logging.getLogger(__name__)


def read_workbook(file: DataFile, known: Known) -> Iterator[Record]:
    sheets = _sheets(file)
    headers = {}
    for title, rows in sheets.items():
        lines = enumerate(rows[:LINES_SEARCHED], 1)
        if header := best_header([Header.of(line, list(map(_text, cells)), {}) for line, cells in lines], known):
            headers[title] = header
    titles = [title for title, header in headers.items() if known(header.names)] or list(headers)
    if len(titles) > 1:
        listed = ", ".join(map(repr, titles))
        raise InputError(f"{file.name}: the sheets {listed} all hold rows. Name one, as in {file.name}/{titles[0]}.")
    for title in titles:
        if others := [other for other in headers if other != title]:
            log.warning(f"{file.name}: read the sheet {title!r}, and left out {', '.join(map(repr, others))}.")
        header = headers[title]
        # A cell under no name is a remark in the margin. In CSV it could also be the rest of a cell with a comma.
        cells = ([_text(cell) for cell in row[: len(header.names)]] for row in sheets[title][header.line :])
        yield from records(enumerate(cells, header.line + 1), header, file.name, known)


def _sheets(file: DataFile) -> dict[str, list[list[Any]]]:
    """The sheet that the source names, or else all that are visible."""
    try:
        from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum
    except ImportError:
        raise InputError(f"{file.name}: workbooks need a package: pip install python-calamine") from None

    with open_bytes(file.content) as stream:
        try:
            book = CalamineWorkbook.from_filelike(stream)
            titles = [sheet.name for sheet in book.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible]
            if file.sheet and file.sheet not in book.sheet_names:
                listed = ", ".join(map(repr, book.sheet_names))
                raise InputError(f"{file.name} has no sheet {file.sheet!r}, only {listed}.")
            titles = [file.sheet] if file.sheet else titles
            return {title: book.get_sheet_by_name(title).to_python(skip_empty_area=False) for title in titles}
        except CalamineError as error:
            raise InputError(f"{file.name}: not a whole workbook, or one with a password: {error}") from None


def _text(cell: Any) -> str:
    """As Excel shows a cell without a number format. It keeps every number as a float, of 15 digits."""
    if isinstance(cell, bool):
        return str(cell).upper()
    return f"{cell:.15g}" if isinstance(cell, float) else str(cell)
