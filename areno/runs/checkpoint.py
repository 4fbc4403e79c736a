"""Checkpoints: the tensors that training changes, whole and by name, so that any number of devices can resume them.

checkpoints/step-N/tensors-K.safetensors    weights, optimiser moments and loss scale
checkpoints/step-N/manifest.json            the format, the step, and each file's SHA-256
"""

import hashlib
import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from areno.errors import InputError, RunStoppedError
from areno.runs import atomic
from areno.runs.claim import check_own
from areno.runs.folder import FORMAT, RunFolder, check_format

log = logging.getLogger(__name__)

FILE_BYTES = 2**30
"""A file is gathered and written at a time, which bounds the memory that a save takes."""


def write_tensors(path: Path, number: int, tensors: dict[str, Tensor]) -> dict[str, str]:
    """Adds a file to the checkpoint that is being written aside. Gives its entry for the manifest."""
    check_finite(tensors)
    file, content = atomic.aside(path) / f"tensors-{number}.safetensors", safetensors.torch.save(tensors)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(content)
    return {file.name: hashlib.sha256(content).hexdigest()}


def publish(path: Path, step: int, digests: dict[str, str]) -> None:
    """Makes a checkpoint of the files that `write_tensors` wrote."""
    manifest = {"format": FORMAT, "step": step, "files": digests}
    (atomic.aside(path) / "manifest.json").write_text(json.dumps(manifest, indent=2) + "\n")
    atomic.publish(path)


def read_tensors(path: Path) -> Iterator[tuple[str, Tensor]]:
    for file in _manifest(path)["files"]:
        yield from safetensors.torch.load_file(path / file).items()


def step_of(path: Path) -> int:
    return _manifest(path)["step"]


def latest(folder: RunFolder) -> Path | None:
    """The newest checkpoint that is whole. Damaged ones after it are named and removed."""
    for leftover in folder.path.glob("checkpoints/.*.partial"):
        atomic.discard(leftover)
    damaged: dict[Path, str] = {}
    for path in reversed(folder.checkpoints):
        if found := fault(path):
            check_own(path)
            damaged[path] = f"{path} is damaged ({found})"
            continue
        for later, message in damaged.items():
            log.warning("%s; going back to %s", message, path.name)
            atomic.remove(later)
        return path
    if damaged:
        raise InputError(f"no checkpoint is usable: {'; '.join(damaged.values())}. Use --overwrite to start again")
    return None


def check_finite(tensors: dict[str, Tensor]) -> None:
    """The last guard before a file: finite gradients can still overflow a weight."""
    for name, tensor in tensors.items():
        if tensor.is_floating_point() and not tensor.isfinite().all():
            raise RunStoppedError(f"{name} is not finite, so nothing was saved; a lower train.lr may help")


def names_by_file(state: dict[str, Tensor]) -> Iterator[list[str]]:
    names: list[str] = []
    size = 0
    for name, tensor in state.items():
        if names and size + tensor.nbytes > FILE_BYTES:
            yield names
            names, size = [], 0
        names.append(name)
        size += tensor.nbytes
    yield names


def _manifest(path: Path) -> dict[str, Any]:
    return json.loads((path / "manifest.json").read_text())


def fault(path: Path) -> str | None:
    """What is wrong with a checkpoint, if anything."""
    try:
        manifest = _manifest(path)
        check_format(manifest["format"], path)
        if path.name != f"step-{manifest['step']}":
            return f"its manifest is of step {manifest['step']}"
        for name, digest in manifest["files"].items():
            if hashlib.sha256((path / name).read_bytes()).hexdigest() != digest:
                return f"{name} does not match its checksum"
    except InputError:
        raise
    except FileNotFoundError as error:
        return f"{Path(error.filename).name} is missing"
    except (ValueError, KeyError, TypeError, AttributeError):
        return "manifest.json cannot be read"
    return None
