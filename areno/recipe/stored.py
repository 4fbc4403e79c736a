"""A recipe that a run has stored. Its paths are absolute, and they follow when the run or its project is moved."""

import glob
import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

RESULTS = ("final", "best")


def record_in(folder: Path) -> dict[str, Any] | None:
    """The folder's run.json, if areno wrote it. Other tools use that name too."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        record = json.loads((folder / "run.json").read_bytes())
        if isinstance(record["format"], int) and record["versions"]["areno"]:
            return record
    return None


def home_of(folder: Path) -> Path:
    """The run of which `folder` is the final/ or best/. Any other folder, such as a copy of those, is its own."""
    place = absolute(folder.resolve() if folder.is_symlink() else folder)
    if place.name in RESULTS and (outer := record_in(place.parent)) and (own := record_in(place)):
        return place.parent if outer["id"] == own["id"] else folder
    return folder


def as_stored(values: dict[str, Any], file: Path) -> dict[str, Any]:
    """The values of a recipe file, followed if it is a run's own recipe.yaml."""
    record = record_in(file.parent) if file.name == "recipe.yaml" else None
    return followed(values, record, home_of(file.parent)) if record else values


def followed(values: dict[str, Any], record: dict[str, Any], home: Path) -> dict[str, Any]:
    """A run's recipe, for the place `home` where the run is now.

    `output` is that place, unless it was edited. A file in the run is taken from there. A file that is gone is looked
    for where it used to lie relative to the run.
    """
    output = record["recipe"]["output"]

    def follow(path: Path) -> Path:
        # Format 1 did not always say where a run was, but `output` was relative to one of its project's folders.
        for then in [Path(record["path"])] if "path" in record else [top / output for top in reversed(path.parents)]:
            with suppress(ValueError):  # on another drive
                now = absolute(home / os.path.relpath(path, then))
                if _exists(now) and (path.is_relative_to(then) or not _exists(path)):
                    return now
        return path

    return with_paths(values, follow) | {"output": str(home) if values["output"] == output else values["output"]}


def with_paths(values: Any, change: Callable[[Path], Path]) -> Any:
    """A recipe's values, with each absolute path changed, also that in `FILE.py:NAME`."""
    if isinstance(values, dict):
        return {key: with_paths(value, change) for key, value in values.items()}
    if isinstance(values, list):
        return [with_paths(value, change) for value in values]
    if isinstance(values, str) and Path(values).is_absolute():
        path = re.sub(r"(?<=\.py):\w+$", "", values)
        if (changed := change(Path(path))) != Path(path):
            return str(changed) + values[len(path) :]
    return values


def absolute(path: Path) -> Path:
    """Without following links, so that a runs/ that leads to another disk is still in its project."""
    return Path(os.path.normpath(path.absolute()))


def _exists(path: Path) -> bool:
    return os.path.lexists(path) or any(glob.iglob(str(path), recursive=True))  # noqa: PTH207
