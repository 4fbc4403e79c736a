"""The run folder: what it holds, and who may write to it. Imports no torch."""

import json
import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from areno.errors import InputError
from areno.recipe import Recipe, load_recipe, write_recipe
from areno.recipe.from_python import SAVED_ROWS, GivenRows
from areno.runs import atomic

log = logging.getLogger(__name__)

FORMAT = 1
"""Of run folders and their checkpoints. Every later release must read this one: see tests/runs/format-1."""

CONTENTS = (
    "final",
    "checkpoints",
    "cache",
    "metrics.jsonl",
    "samples.json",
    "report.html",
    "tensorboard",
    "recipe.yaml",
    *SAVED_ROWS.values(),
)
"""What a run writes beside run.json. Nothing else in the folder is ever removed."""

MAY_CHANGE = (
    *("output", "engine", "data.packing", "data.train", "data.eval"),  # the data is compared by its hash
    *("train.micro_batch_tokens", "train.checkpointing", "train.parallel"),
    *("train.save_every", "train.keep", "train.eval_every", "train.samples", "train.trackers"),
)
"""Keys that may differ on resuming, because they do not change what is learnt."""


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def open(cls, path: str | Path) -> "RunFolder":
        """The run at `path`, which may also be its final/ or a copy of that."""
        path = Path(path)
        if not (path / "run.json").is_file():
            raise InputError(f"{path} is not a run: it has no run.json. Give the `output` folder of `areno train`")
        is_final = path.resolve().name == "final" and (path.resolve().parent / "run.json").is_file()
        return cls(path.resolve().parent if is_final else path)

    @property
    def record(self) -> dict[str, Any]:
        """run.json"""
        file = self.path / "run.json"
        try:
            record = json.loads(file.read_text(encoding="utf-8"))
            check_format(record["format"], file)
        except InputError:
            raise
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{file} is damaged: {error}") from error
        return record

    @property
    def recipe(self) -> Recipe:
        """The recipe that the run was trained with. It comes from run.json, since people edit recipe.yaml."""
        return load_recipe(self.record["recipe"])

    @property
    def final(self) -> Path:
        """Where the result is. A copy of final/ is its own."""
        is_result = any((self.path / name).is_file() for name in ("adapter_config.json", "config.json"))
        return self.path if is_result and not (self.path / "final").is_dir() else self.path / "final"

    @property
    def checkpoints(self) -> list[Path]:
        """Oldest first."""
        found = [path for path in self.path.glob("checkpoints/step-*") if path.name[5:].isdecimal()]
        return sorted(found, key=lambda path: int(path.name[5:]))

    def metrics(self) -> list[dict[str, Any]]:
        """The lines of metrics.jsonl, without one that a kill or a full disk cut short."""
        file, lines = self.path / "metrics.jsonl", []
        for line in file.read_bytes().splitlines() if file.is_file() else []:
            with suppress(ValueError):
                lines.append(json.loads(line))
        return lines

    def save_record(self, record: dict[str, Any]) -> None:
        atomic.write_text(self.path / "run.json", json.dumps(record, indent=2) + "\n")

    def save_recipe(self, recipe: Recipe) -> None:
        with atomic.writing(self.path / "recipe.yaml") as draft:
            write_recipe(recipe, draft)

    def seal(self, recipe: Recipe, record: dict[str, Any]) -> None:
        """Ends the writing of a result. Its record lists its files, to tell them from any that the user adds."""
        self.save_recipe(recipe)
        self.save_record(record | {"files": sorted(["run.json", *(file.name for file in self.path.iterdir())])})

    def save_rows(self, recipe: Recipe) -> None:
        """Keeps the rows that came from memory, for resuming and for `areno eval`."""
        for source in recipe.sources:
            if isinstance(source, GivenRows):
                with atomic.writing(Path(str(source.path))) as draft:
                    shutil.copyfile(source.draft, draft)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other processes out. The system lifts the lock when its holder dies."""
        lock = FileLock(self.path / ".lock")
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=1)
        except Timeout:
            raise InputError(f"another process is training in {self.path}. Stop it, or set another `output`") from None
        except OSError as error:
            raise InputError(f"output: cannot write to {self.path}: {error.strerror}") from error
        try:
            yield
        finally:
            lock.release()

    def admit(self, recipe: Recipe, *, resume: bool, overwrite: bool) -> dict[str, Any] | None:
        """Checks that this recipe may write here. Gives the record of the run to resume, if there is one."""
        if resume and overwrite:
            raise InputError("give either --resume or --overwrite, not both")
        if not (self.path / "run.json").exists():
            if taken := [name for name in CONTENTS if (self.path / name).exists()]:
                raise InputError(
                    f"{self.path} is not a run, and a run would replace its {taken[0]}. Set another `output`"
                )
            return None
        if resume:
            record = self.record
            self._check_same_recipe(recipe)
            return record
        if not overwrite:
            raise InputError(
                f"{self.path} already holds a run. Add --resume to go on with it or --overwrite to replace it, "
                "or set another `output`"
            )
        for source in filter(None, (recipe.model.name, recipe.model.adapter, recipe.model.tokenizer)):
            if any(Path(source).resolve().is_relative_to((self.path / name).resolve()) for name in CONTENTS):
                raise InputError(
                    f"--overwrite would delete {source}, which this recipe starts from. Set another `output`"
                )
        return None

    def clear(self, recipe: Recipe) -> None:
        """Removes what an earlier run wrote, but not its saved rows if the new run reads them."""
        read = {Path(source.path).resolve() for source in recipe.sources if source.path}
        for name in CONTENTS:
            if name not in SAVED_ROWS.values() or (self.path / name).resolve() not in read:
                atomic.remove(self.path / name)

    def _check_same_recipe(self, recipe: Recipe) -> None:
        refused = []
        for key, old, new in differences(self.recipe.model_dump(mode="json"), recipe.model_dump(mode="json")):
            change = f"{key} was {json.dumps(old)} and is now {json.dumps(new)}"
            if not any(f"{key}.".startswith(f"{free}.") for free in MAY_CHANGE):
                refused.append(change)
            elif key != "output":
                log.info("%s", change)
        if refused:
            raise InputError(
                f"cannot resume {self.path} with a changed recipe: {'; '.join(refused)}. "
                f"Resume with {self.path / 'recipe.yaml'}, or set another `output`"
            )


def check_format(found: int, where: Path) -> None:
    if found > FORMAT:
        raise InputError(f"{where} has format {found}, and this areno reads up to {FORMAT}. Upgrade areno")


def differences(old: Any, new: Any, key: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Where two nested mappings differ: the dotted key, and both values."""
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            yield from differences(old.get(name), new.get(name), f"{key}.{name}" if key else name)
    elif old != new:
        yield key, old, new
