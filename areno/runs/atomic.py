"""Files and folders that are either whole or absent, wherever the process is killed: write aside, sync, rename."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def aside(path: Path) -> Path:
    """Where `path` is while it is being written or removed. Nothing reads from there."""
    return path.with_name(f".{path.name}.partial")


@contextmanager
def writing(path: Path) -> Iterator[Path]:
    """Gives a place to make a file or a folder, which becomes `path` if the block succeeds."""
    draft = aside(path)
    discard(draft)
    try:
        yield draft
        publish(path)
    finally:
        discard(draft)


def write_text(path: Path, text: str) -> None:
    with writing(path) as draft:
        draft.write_text(text, encoding="utf-8")


def publish(path: Path) -> None:
    """Syncs what was written aside, and gives it its name."""
    draft = aside(path)
    for entry in [*draft.rglob("*"), draft]:
        _sync(entry)
    old = aside(path.with_name(f"{path.name}.old"))
    discard(old)
    if path.is_dir():  # a rename replaces a file, but not a folder
        path.rename(old)
    draft.replace(path)
    discard(old)
    _sync(path.parent)


def remove(path: Path) -> None:
    """Removes a file or a folder, if it is there. No half-emptied folder is ever seen under its name."""
    discard(aside(path))
    if path.exists():
        path.rename(aside(path))
        discard(aside(path))


def discard(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _sync(path: Path) -> None:
    if os.name == "nt" and path.is_dir():  # Windows cannot open a folder
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
