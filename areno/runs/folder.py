"""The run folder, and what it holds. Imports no torch."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from areno.errors import InputError
from areno.recipe import Recipe, load_recipe, write_recipe
from areno.recipe.stored import absolute, followed, home_of, record_in
from areno.runs import atomic

FORMAT = 1
"""Of run folders and their checkpoints. Every later release must read this one: see tests/runs/format-1."""


@dataclass(frozen=True)
class RunFolder:
    """A run; or a result that stands for one, such as best/ or a copy of final/."""

    path: Path
    base: str | None = None
    """Where the run's base model is, if no longer where its recipe says."""
    within: Path | None = None
    """The run that this is a result of, if it lies in one."""

    @classmethod
    def open(cls, path: "str | Path | RunFolder", base: str | None = None) -> "RunFolder":
        if isinstance(path, RunFolder):
            return path
        path = user_path(path)
        if not (path / "run.json").is_file():
            raise InputError(f"{path} is not a run: it has no run.json. Give the `output` folder of `areno train`")
        if (home := home_of(path)) == path or path.resolve() == (home / "final").resolve():
            return cls(home, base)
        return cls(path, base, home)

    @classmethod
    def holding(cls, path: str | Path) -> "RunFolder":
        """The whole run, also where `path` is its best/ or one of its checkpoints."""
        path = user_path(path)
        return cls.open(run_of_checkpoint(path) or home_of(path))

    @property
    def record(self) -> dict[str, Any]:
        """run.json"""
        file = self.path / "run.json"
        if (record := record_in(self.path)) is None:
            raise InputError(f"{file} is damaged, or another program wrote it")
        check_format(record["format"], file)
        return record | {"model_revision": None} if self.base else record

    @property
    def recipe(self) -> Recipe:
        """The recipe that the run was trained with. It comes from run.json, since people edit recipe.yaml."""
        record = self.record
        values = followed(record["recipe"], record, self.home)
        if self.base:
            values["model"] |= {"name": self.base, "revision": None}
        if values["model"].get("quantize") == "nf4":  # areno 0.1.0 had no such key, and left the experts in 16 bits
            values["model"].setdefault("quantize_experts", False)
        return load_recipe(values)

    def as_begun(self, recipe: Recipe) -> Recipe:
        """The recipe to resume with. Where it is silent, the experts stay as the run has held them."""
        if "quantize_experts" in recipe.model.model_fields_set:
            return recipe
        model = recipe.model.model_copy(update={"quantize_experts": self.recipe.model.quantize_experts})
        return recipe.model_copy(update={"model": model})

    @property
    def home(self) -> Path:
        return self.within or self.path

    @property
    def final(self) -> Path:
        """Where the result is. best/ is its own, and so is a copy of final/."""
        has_model = any((self.path / name).is_file() for name in ("adapter_config.json", "config.json"))
        is_run = any((self.path / name).exists() for name in ("final", "metrics.jsonl"))
        return self.path if has_model and not is_run else self.path / "final"

    @property
    def checkpoints(self) -> list[Path]:
        """Oldest first."""
        found = [path for path in self.path.glob("checkpoints/step-*") if path.name[5:].isdecimal()]
        return sorted(found, key=lambda path: int(path.name[5:]))

    def metrics(self) -> list[dict[str, Any]]:
        """The lines of metrics.jsonl that led to this result, without one that a kill or a full disk cut short."""
        file, lines = self.home / "metrics.jsonl", []
        for line in file.read_bytes().splitlines() if file.is_file() else []:
            with suppress(ValueError):
                lines.append(json.loads(line))
        if self.within:
            last = self.record["steps_done"]
            return [line for line in lines if line["step"] <= last]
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


def run_of_checkpoint(path: Path) -> Path | None:
    """The run in which `path` is a checkpoint, if it is one."""
    run = absolute(path).parent.parent
    return run if absolute(path) in RunFolder(run).checkpoints and record_in(run) else None


def user_path(path: str | Path) -> Path:
    """A shell leaves the ~ in `--to=~/a` alone, and so does Python."""
    return Path(path if Path(path).exists() else os.path.expanduser(path))  # noqa: PTH111 (pathlib's may raise)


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
