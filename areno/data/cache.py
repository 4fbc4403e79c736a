"""Encoding a source once: stores are kept under a key of everything that decides their content."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict
from functools import cache
from importlib.metadata import version
from pathlib import Path

from filelock import FileLock
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from areno.data.encoder import Encoder
from areno.data.images.files import are_unchanged
from areno.data.images.processor import Processor, with_images
from areno.data.outcomes import Outcome, RowRules, encode_samples
from areno.data.readers import data_files, files_of, hub_dataset
from areno.data.sample import Sample, chosen_columns, chosen_images, read_samples
from areno.data.store import Store, write_store
from areno.errors import InputError
from areno.recipe.schema import Recipe, Source

DEFAULT_GIGABYTES = 10


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "areno"
    return Path(os.environ.get("ARENO_CACHE") or default).expanduser() / "tokens"


def most_bytes() -> float:
    setting = os.environ.get("ARENO_CACHE_GB") or str(DEFAULT_GIGABYTES)
    if not re.fullmatch(r"\d+(\.\d+)?", setting):
        raise InputError(f"ARENO_CACHE_GB is {setting!r}. Set it to a number of gigabytes, such as 50.")
    return float(setting) * 1e9


def open_store(source: Source, recipe: Recipe, encoder: Encoder, rules: RowRules, processor: Processor) -> Store:
    """Any number of processes may call this at once. One encodes, and the others wait for it."""
    found = data_files(source)
    files = [source.hub] if source.hub else [file.name for file in found]
    if source.hub:
        content = hub_dataset(source)._fingerprint  # noqa: SLF001 (the only name that `datasets` has for its hash)
    else:
        content = [[file.selection for file in found], [_file_hash(path) for path in files_of(source)]]
    settings = [
        source.encoding,
        source.limit,
        chosen_columns(source, recipe),
        chosen_images(source, recipe),
        processor.takes_images,
        asdict(rules),
    ]
    key = json.dumps([content, settings, encoder.fingerprint, _code_hash()])
    folder = cache_folder() / hashlib.sha256(key.encode()).hexdigest()[:32]

    def image_setup() -> str:
        """An image's path is relative to its data file, so here it matters where that is."""
        homes = sorted({str(Path(name).absolute().parent) for name in files})
        return hashlib.sha256(json.dumps([processor.fingerprint, recipe.data.max_pixels, homes]).encode()).hexdigest()

    if store := _whole_store(folder, files, image_setup):
        with suppress(OSError):  # a cache that cannot be written still serves what it has
            os.utime(folder)  # tells `prune_cache` when it was last used
        return store
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{folder}.lock"):
            if not _whole_store(folder, files, image_setup):
                samples = read_samples(source, recipe, processor.takes_images, for_old_run=encoder.for_old_run)
                samples = with_images(samples, processor, recipe)
                _write(folder, encode_samples(_with_progress(samples), encoder, rules), files, image_setup)
            return Store(folder, files)
    except OSError as error:
        raise InputError(
            f"the token cache {folder.parent} cannot be written: {error.strerror}. "
            "Make room there, or set ARENO_CACHE to another folder."
        ) from None


def prune_cache(keep: list[Store]) -> None:
    """Removes the stores that have gone unused the longest, until the cache is within its limit or only `keep` is left.

    A run that has one of them open goes on reading it, since its files are mapped into memory.
    """
    stores = []
    for folder in cache_folder().glob("[0-9a-f]" * 32):
        with suppress(OSError):  # another process may be removing it
            stores.append((folder.stat().st_mtime, folder, sum(file.stat().st_size for file in folder.iterdir())))
    excess = sum(size for _, _, size in stores) - most_bytes()
    for _, folder, size in sorted(stores):
        if excess > 0 and all(folder != store.folder for store in keep):
            # The lock is held while a store is written, and its Timeout is an OSError.
            with suppress(OSError), FileLock(f"{folder}.lock", blocking=False):
                shutil.rmtree(folder)
                excess -= size


def _whole_store(folder: Path, files: list[str], image_setup: Callable[[], str]) -> Store | None:
    try:
        store = Store(folder, files)
        setup = store.index["image_setup"]
        return store if not setup or (setup == image_setup() and are_unchanged(folder / "stamps")) else None
    except (OSError, ValueError, InputError):  # encoding again tells at which row
        return None


def _write(folder: Path, outcomes: Iterator[Outcome], files: list[str], image_setup: Callable[[], str]) -> None:
    shutil.rmtree(folder, ignore_errors=True)  # what a killed process left
    folder.mkdir()
    try:
        write_store(folder, outcomes, files, image_setup)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise


def _with_progress(samples: Iterator[Sample]) -> Iterator[Sample]:
    console = Console(stderr=True)
    columns = SpinnerColumn(), TextColumn("Encoding row {task.completed:,}"), TimeElapsedColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        yield from progress.track(samples)


def _file_hash(path: Path) -> str:
    digest = hashlib.sha256()
    try:
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}.") from None
    return digest.hexdigest()


@cache
def _code_hash() -> list[str]:
    """A change to how data is read or encoded, here or in the libraries, must not be hidden by an old store."""
    package = Path(__file__).parent
    files = [*package.rglob("*.py"), *package.rglob("*.jinja"), package.with_name("textfile.py")]
    return [*map(_file_hash, sorted(files)), version("transformers"), version("tokenizers")]
