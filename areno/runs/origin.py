"""The weights that a run started from. A path says where they were; a fingerprint says which they are."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path

from areno.errors import InputError
from areno.recipe.schema import Model
from areno.runs.folder import RunFolder

WINDOW = 1024
"""The bytes that are read at the start, the middle and the end of each tensor. Training changes all of them."""


def origin_of(model: Model, commit: str | None) -> dict[str, str | None]:
    """For run.json, once the model has loaded. `commit` is that of a model on the hub."""
    return {key: _fingerprint(model, key, commit) for key in ("name", "adapter")}


def check_origin(folder: RunFolder, *, tuned: bool) -> None:
    """Raises unless the weights that the run's result needs, or without `tuned` its start, are as they were."""
    recipe, record = folder.recipe, folder.record
    for key in ("name", "adapter") if not tuned else ("name",) if recipe.lora else ():
        place, expected = getattr(recipe.model, key), record.get("origin", {}).get(key)
        what = "base model" if key == "name" else "first adapter"
        remedy = " Say with --base where the one that it was trained on is." if key == "name" else ""
        if place and Path(place).is_absolute() and not Path(place).is_dir():
            raise InputError(f"{folder.home} needs its {what}, and there is none at {place}.{remedy}")
        is_pinned = key == "name" and record["model_revision"]
        if expected and not is_pinned and _fingerprint(recipe.model, key, None) != expected:
            raise InputError(f"{folder.home} needs its {what}, and {place} has other weights than that had.{remedy}")


def _fingerprint(model: Model, key: str, commit: str | None) -> str | None:
    """It does not depend on where the files are, or on how the tensors are spread over them."""
    if key == "adapter":
        files = _files(model.adapter, None, "adapter_model") if model.adapter else []
    else:
        files = _files(model.name, commit or model.revision, "model") if model.init == "pretrained" else []
    digests: dict[str, str] = {}
    for path in files:
        try:
            digests |= _tensor_digests(path)
        except (OSError, ValueError, KeyError, MemoryError, OverflowError) as error:
            raise InputError(f"{path} is not a whole safetensors file") from error
    return hashlib.sha256(json.dumps(digests, sort_keys=True).encode()).hexdigest()[:16] if files else None


def _files(name: str, revision: str | None, stem: str) -> list[Path]:
    from transformers.utils import cached_file

    def find(file: str) -> Path:
        return Path(name, file) if Path(name).is_dir() else Path(cached_file(name, file, revision=revision))

    with suppress(OSError):
        if (whole := find(f"{stem}.safetensors")).is_file():
            return [whole]
    with suppress(OSError):
        shards = json.loads(find(f"{stem}.safetensors.index.json").read_bytes())["weight_map"].values()
        return list(map(find, set(shards)))
    return []


def _tensor_digests(path: Path) -> dict[str, str]:
    digests = {}
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        header.pop("__metadata__", None)
        first = file.tell()
        for name, tensor in header.items():
            start, end = tensor["data_offsets"]
            size, digest = min(WINDOW, end - start), hashlib.sha256(f"{tensor['dtype']}{tensor['shape']}".encode())
            for place in (start, (start + end - size) // 2, end - size):
                file.seek(first + place)
                digest.update(file.read(size))
            digests[name] = digest.hexdigest()
    return digests
