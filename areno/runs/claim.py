"""Who may write to a run folder. areno replaces only what it can prove that it wrote, and only for a run that starts.

A run that is being replaced stays in the folder, with each of its files under a hidden name, until the new run has
made its first step. Its run.json is hidden first and comes back last, so a kill at any moment loses neither run.
"""

import json
import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from areno.errors import InputError
from areno.recipe import Recipe
from areno.recipe.from_python import SAVED_ROWS, GivenRows
from areno.recipe.stored import RESULTS, record_in, with_paths
from areno.runs import atomic, held_out, samples
from areno.runs.folder import RunFolder, differences

log = logging.getLogger(__name__)

FILES = ("metrics.jsonl", "report.html", "recipe.yaml", samples.FILE, held_out.FILE, *SAVED_ROWS.values())
"""What a run writes beside run.json, its results and these shared folders, in which other files are left alone."""
SHARED = ("checkpoints", "cache", "tensorboard")

MAY_CHANGE = (
    *("output", "engine", "data.packing", "data.train", "data.eval"),  # the data is compared by its hash
    *("data.chat_template", "model.tokenizer", "train.micro_batch_tokens", "train.checkpointing", "train.parallel"),
    *("train.save_every", "train.keep", "train.eval_every", "train.eval_answers", "train.samples", "train.trackers"),
    *("train.best", "train.patience"),
)
"""Keys that may differ on resuming, because they do not change what is learnt."""

_LITTER = (".DS_Store", "Thumbs.db", "desktop.ini")


@contextmanager
def locked(folder: RunFolder) -> Iterator[None]:
    """Keeps other processes out. The system lifts the lock when its holder dies."""
    lock = FileLock(folder.path / ".areno.lock")
    try:
        folder.path.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=1)
    except Timeout:
        raise InputError(f"another process is training in {folder.path}. Stop it, or set another `output`") from None
    except OSError as error:
        raise InputError(f"output: cannot write to {folder.path}: {error.strerror}") from error
    try:
        if _hidden(folder.path / "run.json").exists():
            log.info("the run that was to replace the one in %s never started, so that one is back", folder.path)
            take_back(folder)
        elif record_in(folder.path):  # a kill may have left a part of the run that this one replaced
            keep(folder)
        yield
    finally:
        lock.release()


def admit(folder: RunFolder, recipe: Recipe, *, resume: bool, overwrite: bool) -> dict[str, Any] | None:
    """Checks that this recipe may write here. Gives the record of the run to resume, if there is one."""
    if resume and overwrite:
        raise InputError("give either --resume or --overwrite, not both")
    if not record_in(folder.path):
        if taken := [name for name in ("run.json", *RESULTS, *SHARED, *FILES) if (folder.path / name).exists()]:
            raise InputError(
                f"{folder.path} is not a run of areno, and a run would replace its {taken[0]}. Set another `output`"
            )
        return None
    record = folder.record
    if folder.final == folder.path:
        raise InputError(f"{folder.path} is the result of a run, and cannot hold one. Set another `output`")
    if not resume and not overwrite:
        raise InputError(
            f"{folder.path} already holds a run. Add --resume to go on with it or --overwrite to replace it, "
            "or set another `output`"
        )
    if resume:
        _check_same_recipe(folder, folder.as_begun(recipe))
    else:
        _check_not_needed(folder, recipe)
    if overwrite or not has_finished(folder):
        results = RESULTS if recipe.data.eval and recipe.train.best else ("final",)
        for path in [*(folder.path / name for name in results), *(folder.checkpoints if overwrite else [])]:
            check_own(path)
    return record if resume else None


def has_finished(folder: RunFolder) -> bool:
    return folder.record["status"] == "finished" and folder.final.is_dir()


def check_own(path: Path) -> None:
    if foreign := foreign_in(path):
        raise InputError(f"this run did not write {foreign}, and would delete it. Move it, or set another `output`")


def foreign_in(path: Path) -> Path | None:
    """Something that the run did not write, in or in place of one of its results or checkpoints."""
    if not path.is_dir():
        return path if path.exists() else None
    if path.name not in RESULTS:
        patterns = ["manifest.json", "tensors-*.safetensors"]
    elif _is_own_result(path):
        patterns = RunFolder(path).record.get("files", ["*"])  # the first release listed none
    else:
        return path
    names = (entry.name for entry in sorted(path.iterdir()) if entry.name not in _LITTER)
    return next((path / name for name in names if not any(fnmatchcase(name, known) for known in patterns)), None)


def start(folder: RunFolder, recipe: Recipe, record: dict[str, Any], *, resumes: bool) -> None:
    """Writes a run's first files. Any run that it replaces is hidden, until `keep` or `take_back`."""
    if not resumes and record_in(folder.path):
        for path in [folder.path / "run.json", *_written(folder)]:
            path.rename(_hidden(path))
    folder.save_record(record)
    for source in recipe.sources:  # rows from memory, for resuming; or those that the replaced run had from there
        path = Path(source.path or "")
        rows = source.draft if isinstance(source, GivenRows) else path.parent / _hidden_name(path.name)
        if rows.is_file():
            with atomic.writing(path) as draft:
                shutil.copyfile(rows, draft)
    folder.save_recipe(recipe)


def keep(folder: RunFolder) -> None:
    """The new run has started, so the one that it replaces goes."""
    _hidden(folder.path / "run.json").unlink(missing_ok=True)
    for path in _all_hidden(folder):
        atomic.discard(path)
    _tidy(folder)


def take_back(folder: RunFolder, run_id: str | None = None) -> None:
    """The new run could not start, so it goes, and the one that it was to replace comes back."""
    record, found = folder.path / "run.json", record_in(folder.path)
    if found and (found["id"] == run_id or _hidden(record).exists()):
        for path in [*_written(folder), record]:
            atomic.remove(path)
    for path in sorted(_all_hidden(folder), key=lambda path: path == _hidden(record)):
        path.rename(path.with_name(path.name[1:].removesuffix(".areno-replaced")))
    _tidy(folder)


def _written(folder: RunFolder) -> list[Path]:
    """All that the folder's run wrote, but for run.json."""
    results = [path for name in RESULTS if (path := folder.path / name).is_dir() and not foreign_in(path)]
    files = [*FILES, "cache/*.safetensors", "tensorboard/events.out.tfevents.*"]
    return [*results, *folder.checkpoints, *(path for pattern in files for path in folder.path.glob(pattern))]


def _is_own_result(path: Path) -> bool:
    """A copy of final/ under the name best/ is the user's."""
    own, run = record_in(path), record_in(path.parent)
    return bool(own and run and own["id"] == run["id"] and (path.name == "final") == (own["status"] == "finished"))


def _hidden_name(name: str) -> str:
    return f".{name}.areno-replaced"


def _hidden(path: Path) -> Path:
    return path.with_name(_hidden_name(path.name))


def _all_hidden(folder: RunFolder) -> list[Path]:
    return [path for name in ("", *SHARED) for path in (folder.path / name).glob(_hidden_name("*"))]


def _tidy(folder: RunFolder) -> None:
    for name in SHARED:
        with suppress(OSError):  # unless it is empty
            (folder.path / name).rmdir()


def _check_not_needed(folder: RunFolder, recipe: Recipe) -> None:
    doomed = [path.resolve() for path in _written(folder) if path.name not in SAVED_ROWS.values()]

    def check(path: Path) -> Path:
        if any(map(path.resolve().is_relative_to, doomed)):
            raise InputError(f"--overwrite would delete {path}, which this recipe starts from. Set another `output`")
        return path

    with_paths(recipe.model_dump(mode="json"), check)


def _check_same_recipe(folder: RunFolder, recipe: Recipe) -> None:
    # The starting weights may have moved, as far as the run can prove that they are the same.
    movable = ("model.name", "model.adapter") if "origin" in folder.record else ("model.name",) if recipe.lora else ()
    refused = []
    for key, old, new in differences(folder.recipe.model_dump(mode="json"), recipe.model_dump(mode="json")):
        change = f"{key} was {json.dumps(old)} and is now {json.dumps(new)}"
        if not any(f"{key}.".startswith(f"{free}.") for free in (*MAY_CHANGE, *movable)):
            refused.append(change)
        elif key != "output":
            log.info("%s", change)
    if refused:
        raise InputError(
            f"cannot resume {folder.path} with a changed recipe: {'; '.join(refused)}. "
            f"Resume with {folder.path / 'recipe.yaml'}, or set another `output`"
        )
