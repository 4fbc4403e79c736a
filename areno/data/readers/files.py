"""Which files a source stands for: those of a folder, a glob or a zip archive, and which of them are left out."""

import glob
import json
import logging
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from areno.errors import InputError
from areno.recipe.from_python import SAVED_ROWS, GivenRows
from areno.recipe.schema import Source
from areno.textfile import File

log = logging.getLogger(__name__)

FORMATS = {
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "json"),
    **dict.fromkeys([".csv", ".tsv", ".tab"], "table"),
    **dict.fromkeys([".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"], "workbook"),
    **dict.fromkeys([".txt", ".text", ".md", ".markdown", ".rst"], "text"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    **dict.fromkeys([".arrow", ".feather"], "arrow"),
    ".zip": "archive",
}
RUN_OUTPUT = {
    *("run.json", "metrics.jsonl", "samples.json", "held_out_tokens.gz", *SAVED_ROWS.values()),
    *("checkpoints", "cache", "wandb"),
}
"""What could pass for data among the things that a run writes, for a run whose `output` is the data's own folder."""

_COMPRESSED = (".gz", ".zst", ".xz", ".bz2")
_NOT_DOCUMENTS = ("readme", "license")
_ZIP_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
_LISTED = 5


class DataFile(NamedTuple):
    content: File
    name: str
    """What messages call it."""
    path: Path
    """The file on disk that is it, or that holds it."""
    sheet: str = ""
    """The one to read, if it is a workbook and the source says which."""

    @property
    def selection(self) -> tuple[str | None, str, str]:
        """What decides its rows, beside the bytes at `path`."""
        return format_of(self.content), getattr(self.content, "at", ""), self.sheet


def format_of(file: File) -> str | None:
    return FORMATS.get(_unpacked(file).suffix)


def data_files(source: Source) -> list[DataFile]:
    """In the order in which they are read. A hub data set has none."""
    return _Search(source).found


def files_of(source: Source) -> list[Path]:
    """The files on disk that the source's rows come from."""
    return list(dict.fromkeys(file.path for file in data_files(source)))


def check_files(source: Source) -> None:
    """Raises if the source has no file, and warns of what lies among its files and is not read."""
    for line in _Search(source).describe_left_out():
        log.warning(f"{source.path}: {line}")


class _Search:
    def __init__(self, source: Source) -> None:
        self.found: list[DataFile] = []
        self._left_out: dict[str, list[str]] = defaultdict(list)
        self._visited: set[Path] = set()
        self._root = path = Path(source.path or "")
        if isinstance(source, GivenRows):
            self.found = [DataFile(source.draft, source.argument, source.draft)]
        elif source.path:
            try:
                self.found = list(self._at(path))
            except OSError as error:
                raise InputError(f"{error.filename or path}: cannot be read: {error.strerror}.") from None
            if not self.found:
                raise InputError("\n".join([f"{path}: {self._why_empty(path)}", *self.describe_left_out()]))

    def describe_left_out(self) -> Iterator[str]:
        for reason, names in self._left_out.items():
            more = f" and {len(names) - _LISTED:,} more" * (len(names) > _LISTED)
            yield f"left out {', '.join(names[:_LISTED])}{more}: {reason}."

    def _leave(self, entry: File, reason: str) -> None:
        self._left_out[reason].append(str(PurePath(str(entry)).relative_to(self._root)))

    def _why_empty(self, path: Path) -> str:
        if path.exists() or self._left_out:
            return f"it holds no data file ({', '.join(FORMATS)})."
        near = get_close_matches(path.name, [file.name for file in path.parent.glob("*")], n=1)
        hint = f"Did you mean {near[0]}?" if near else "A path in a recipe is relative to the recipe's folder."
        if not path.suffix and not near:
            hint += " For a data set on the hub, write `{hub: owner/name}`."
        return f"no such file. {hint}"

    def _at(self, path: Path) -> Iterator[DataFile]:
        # Brackets and stars in a name that exists are no pattern.
        self._root = root = next(place for place in (path, *path.parents) if place.exists())
        rest = path.relative_to(root).as_posix() if root != path else ""
        if root.is_dir():
            for file in self._matches(root, rest) if rest else self._folder(root):
                yield from self._file(file)
        elif not rest or format_of(root) in ("archive", "workbook"):
            yield from self._file(root, rest)

    def _file(self, path: Any, inside: str = "") -> Iterator[DataFile]:
        if format_of(path) != "archive":
            yield DataFile(path, str(path), path, inside)
            return
        try:
            chosen = zipfile.Path(path, inside)
        except zipfile.BadZipFile:
            raise InputError(f"{path}: not a whole zip archive. Copy the file again.") from None
        if any(member.flag_bits & 1 or member.compress_type not in _ZIP_METHODS for member in chosen.root.infolist()):
            raise InputError(f"{path}: it has a password, or a kind of compression that Python lacks. Unpack it.")
        folder = zipfile.Path(chosen.root, f"{inside}/") if inside else chosen
        if inside and not (chosen.exists() or folder.exists()):
            raise InputError(f"{path} has no {inside}. It holds {', '.join(chosen.root.namelist()[:20])}.")
        # pandas names the one file of `rows.zip` just `rows`.
        members = [chosen] if inside and chosen.exists() else list(folder.iterdir())
        for member in members if len(members) == 1 and members[0].is_file() else self._folder(folder):
            yield DataFile(member, str(member), path)

    def _matches(self, root: Path, pattern: str) -> Iterator[Path]:
        matches = sorted(root / name for name in glob.glob(pattern, root_dir=root, recursive=True))  # noqa: PTH207
        folders = {folder for match in matches for folder in match.parents if folder.is_relative_to(root)}
        runs = set(filter(_is_run, folders))
        for match in matches:
            if run := next((folder for folder in reversed(match.parents) if folder in runs and folder != root), None):
                self._leave(match, f"in the run folder {run.name}")
            elif root in runs and _is_run_output(root / match.relative_to(root).parts[0]):
                self._leave(match, "a run's own output")
            elif match.is_file():
                yield match
            elif match not in folders:
                self._leave(match, "`*` does not look into folders, as `**/*` does")

    def _folder(self, folder: File, *, inner: bool = False) -> Iterator[File]:
        if isinstance(folder, Path):  # a link may lead back up
            if folder.resolve() in self._visited:
                return
            self._visited.add(folder.resolve())
        if shards := _json_in(folder / "state.json").get("_data_files"):  # from the `save_to_disk` of `datasets`
            yield from (folder / shard["filename"] for shard in shards)
            return
        if splits := _json_in(folder / "dataset_dict.json").get("splits"):
            yield from self._split(folder, splits)
            return

        entries = self._visible(folder)
        plain = {_unpacked(entry).stem for entry in entries if format_of(entry) and not _is_packed(entry)}
        plain |= {entry.name.lower() for entry in entries if entry.is_dir()}
        # Beside a data set's own files, folders hold other things: its raw form, its test split, older versions.
        has_rows = any(format_of(entry) not in (None, "text") and not _is_packed(entry) for entry in entries)
        for entry in entries:
            name = _unpacked(entry)
            if entry.is_dir() and (_is_run(entry) or _is_model(entry)):
                self._leave(entry, "the folder of a run or a model")
            elif entry.is_dir() and has_rows and not inner:
                self._leave(entry, "not beside the data files. Name such a folder as a source of its own to read it")
            elif entry.is_dir():
                yield from self._folder(entry, inner=True)
            elif not entry.is_file() or not format_of(entry):
                self._leave(entry, "not a known kind of data file")
            elif name.stem in _NOT_DOCUMENTS or (has_rows and name.name.startswith(_NOT_DOCUMENTS)):
                self._leave(entry, "a readme or a licence")
            elif _is_packed(entry) and PurePath(name.stem).stem in plain:
                self._leave(entry, "taken for a copy of what has the same name beside it")
            elif format_of(entry) == "archive" and isinstance(folder, zipfile.Path):
                self._leave(entry, "an archive in an archive")
            else:
                yield entry

    def _visible(self, folder: File) -> list[File]:
        """By name, without what the system, an editor or a run has put there."""
        entries, is_run = [], _is_run(folder)
        listed: list[File] = list(folder.iterdir())
        for entry in sorted(listed, key=lambda entry: PurePath(entry.name)):
            if entry.name.startswith((".", "~$", "__MACOSX")):
                if format_of(entry) and not entry.name.startswith(("._", "~$")):
                    self._leave(entry, "hidden")
            elif not (is_run and _is_run_output(entry)):
                entries.append(entry)
        return entries

    def _split(self, folder: File, splits: list[str]) -> Iterator[File]:
        if "train" not in splits and len(splits) > 1:
            raise InputError(f"{folder} has the splits {', '.join(splits)}. Name one, as in {folder / splits[0]}.")
        for split in splits:
            if split == "train" or len(splits) == 1:
                yield from self._folder(folder / split)
            else:
                self._leave(folder / split, "not the `train` split. Name its folder to read it")


def _unpacked(file: File) -> PurePath:
    """Its name in lower case, without the suffix of a compression."""
    name = PurePath(file.name.lower())
    return PurePath(name.stem) if name.suffix in _COMPRESSED else name


def _is_packed(file: File) -> bool:
    """Whether it is of a kind that people keep beside what they unpacked or exported from it."""
    # gzip is not among them: a folder's `a.jsonl` and `a.jsonl.gz` have both been read since the first release.
    return file.name.lower().endswith(_COMPRESSED[1:]) or format_of(file) in ("archive", "workbook", "arrow")


def _json_in(file: File) -> dict[str, Any]:
    """The object in a small file that marks its folder. Empty if it is not there, or is something else."""
    with suppress(OSError, ValueError, KeyError, RecursionError, zipfile.BadZipFile), file.open("rb") as stream:
        if isinstance(value := json.loads(stream.read(1 << 24)), dict):
            return value
    return {}


def _is_run(folder: File) -> bool:
    return {"format", "recipe"} <= _json_in(folder / "run.json").keys()


def _is_model(folder: File) -> bool:
    return "model_type" in _json_in(folder / "config.json") or (folder / "adapter_config.json").exists()


def _is_run_output(entry: File) -> bool:
    """Of an entry in a run's folder. `final` and `best` are runs themselves."""
    return entry.name in RUN_OUTPUT or (entry.is_dir() and (_is_run(entry) or _is_model(entry)))
