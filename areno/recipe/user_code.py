"""The user's own Python, which a recipe names as `file.py:name`. Reading a recipe never runs it; using it does."""

import re
import runpy
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from areno.errors import InputError
from areno.recipe.values import locate

IN_A_FILE = r"\.py:\w+$"

_added_folders: set[str] = set()


def locate_file(name: Any) -> Any:
    """Makes the path in `file.py:name` absolute, and leaves any other value alone."""
    return locate(name) if isinstance(name, str) and re.search(IN_A_FILE, name) else name


def run_file(path: str, purpose: str) -> dict[str, Any]:
    """The globals that the file defines. `purpose`, such as "reward", is for messages."""
    if not Path(path).is_file():
        raise InputError(f"The {purpose} file {path} does not exist.")
    try:
        with _beside(str(Path(path).parent)):
            return runpy.run_path(path, run_name=f"areno_{purpose}")
    except Exception as error:
        raise InputError(f"Loading the {purpose} file {path} raised {describe(error)}.") from error


@contextmanager
def _beside(folder: str) -> Iterator[None]:
    """Lets a file import its neighbours, as a script can.

    Afterwards the folder comes after the libraries, so that a function can still import from it, and a datasets.py
    there hides nothing from areno. Two projects may each have a helpers.py, so an earlier project's gives way.
    """
    for name in {path.stem for path in Path(folder).iterdir()}.intersection(sys.modules):
        origin = Path(getattr(sys.modules[name], "__file__", None) or "")
        if str(origin.parent.parent if origin.stem == "__init__" else origin.parent) in _added_folders - {folder}:
            for loaded in [own for own in sys.modules if own.partition(".")[0] == name]:
                del sys.modules[loaded]
    if folder not in sys.path:
        _added_folders.add(folder)
        sys.path.append(folder)
    sys.path.sort(key=lambda entry: entry in _added_folders and entry != folder)
    sys.path.insert(0, folder)
    try:
        yield
    finally:
        sys.path.remove(folder)


def pick(defined: dict[str, Any], path: str, name: str, kind: str, is_of_kind: Callable[[Any], bool]) -> Any:
    """One of a file's globals, which must be callable. If it is not there, the message lists those of its `kind`."""
    if not callable(defined.get(name)):
        others = [key for key, value in defined.items() if is_of_kind(value)]
        raise InputError(f"{path} has no {kind} {name!r}. It has: {', '.join(others) or 'none'}.")
    return defined[name]


def describe(error: BaseException) -> str:
    """The error and the line that raised it, since the command line shows no traceback."""
    if isinstance(error, SyntaxError):
        return f"{type(error).__name__}: {error}"
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {error} ({Path(frame.filename).name}, line {frame.lineno})"
