"""Showing what areno logs, on standard error."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager


class _Notices(logging.Handler):
    """Writes to the `sys.stderr` of the moment, which a progress bar replaces to keep notices above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + self.format(record), file=sys.stderr)


def speaks() -> bool:
    """Of several processes, one tells for all on its machine."""
    return int(os.environ.get("LOCAL_RANK", 0)) <= 0


@contextmanager
def showing_notices() -> Iterator[None]:
    log, notices = logging.getLogger("areno"), _Notices()
    level = log.level
    log.setLevel(level or (logging.INFO if speaks() else logging.ERROR))
    log.addHandler(notices)
    try:
        yield
    finally:
        log.removeHandler(notices)
        log.setLevel(level)
