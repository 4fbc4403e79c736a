"""Showing text in a terminal: what areno logs, on standard error, and what a command prints."""

import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, redirect_stdout
from typing import Any, TextIO

_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """With control characters spelt out, so that no row, name or answer can steer the terminal that shows it."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def tell(message: object) -> None:
    """Writes to the `sys.stderr` of the moment, which a progress bar replaces to keep notices above itself."""
    print(printable(str(message)), file=sys.stderr)


class _PrintableStream:
    def __init__(self, stream: TextIO) -> None:
        self.unfiltered = stream

    def write(self, text: str) -> int:
        encoding = self.unfiltered.encoding or "utf-8"  # on Windows, a pipe has few characters
        self.unfiltered.write(printable(text).encode(encoding, "backslashreplace").decode(encoding))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.unfiltered, name)


def printable_output() -> AbstractContextManager[Any]:
    """Makes all that is printed `printable`. For colours, write to `sys.stdout.unfiltered`."""
    return redirect_stdout(_PrintableStream(sys.stdout))  # type: ignore[type-var]


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        tell(prefix + self.format(record))


def speaks() -> bool:
    """Of several processes, one tells for all on its machine."""
    return int(os.environ.get("LOCAL_RANK", 0)) <= 0


@contextmanager
def logging_from(level: int, name: str) -> Iterator[None]:
    log = logging.getLogger(name)
    before = log.level
    log.setLevel(level)
    try:
        yield
    finally:
        log.setLevel(before)


@contextmanager
def showing_notices() -> Iterator[None]:
    log, notices = logging.getLogger("areno"), _Notices()
    log.addHandler(notices)
    try:
        with (
            logging_from(log.level or (logging.INFO if speaks() else logging.ERROR), "areno"),
            logging_from(logging.CRITICAL, "bitsandbytes"),  # PEFT imports it for every adapter, and it warns then
        ):
            yield
    finally:
        log.removeHandler(notices)
