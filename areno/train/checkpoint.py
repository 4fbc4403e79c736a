"""Checkpoints: the tensors that training changes, whole and by name, so that any number of devices can resume them.

checkpoints/step-N/tensors-K.safetensors    weights, optimiser moments and loss scale
checkpoints/step-N/manifest.json            the format, the step, and each file's SHA-256
"""

import hashlib
import json
import logging
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from areno.errors import InputError
from areno.train import atomic
from areno.train.devices import Devices, whole
from areno.train.folder import FORMAT, RunFolder, check_format
from areno.train.stopping import RunStoppedError

log = logging.getLogger(__name__)

FILE_BYTES = 2**30
"""A file is gathered and written at a time, which bounds the memory that a save takes."""


class Checkpoints:
    def __init__(self, folder: RunFolder, devices: Devices, keep: int) -> None:
        self.folder, self.devices, self.keep = folder, devices, keep

    def save(self, step: int, state: dict[str, Tensor]) -> None:
        """Older checkpoints are pruned only when the new one is whole."""
        path = self.folder.path / "checkpoints" / f"step-{step}"
        draft, digests = atomic.aside(path), {}
        try:
            for number, names in enumerate(_files(state)):
                tensors = {name: whole(state[name].detach()).cpu().contiguous() for name in names}
                file = draft / f"tensors-{number}.safetensors"
                digests[file.name] = self.devices.on_main(partial(_write, file, tensors))
            self.devices.on_main(partial(self._publish, path, {"format": FORMAT, "step": step, "files": digests}))
        finally:
            if self.devices.is_main:
                atomic.discard(draft)

    def latest(self) -> Path | None:
        """The newest checkpoint that is whole. Damaged ones after it are named and removed."""
        return self.devices.on_main(self._latest)

    def once(self, name: str, compute: Callable[[], Tensor]) -> Tensor:
        """`compute()`, or its result from an earlier start of this run."""
        path = self.folder.path / "cache" / f"{name}.safetensors"
        value = self.devices.on_main(partial(_read_cached, path))
        if value is None:
            value = compute()
            self.devices.on_main(partial(_write_cached, path, value))
        return value

    def _publish(self, path: Path, manifest: dict[str, object]) -> None:
        (atomic.aside(path) / "manifest.json").write_text(json.dumps(manifest, indent=2) + "\n")
        atomic.publish(path)
        for old in self.folder.checkpoints[: -self.keep]:
            atomic.remove(old)

    def _latest(self) -> Path | None:
        for leftover in self.folder.path.glob("checkpoints/.*.partial"):
            atomic.discard(leftover)
        damaged: dict[Path, str] = {}
        for path in reversed(self.folder.checkpoints):
            if fault := _fault(path):
                damaged[path] = f"{path} is damaged ({fault})"
                continue
            for later, message in damaged.items():
                log.warning("%s; going back to %s", message, path.name)
                atomic.remove(later)
            return path
        if damaged:
            raise InputError(f"no checkpoint is usable: {'; '.join(damaged.values())}. Use --overwrite to start again")
        return None


@torch.no_grad()
def restore(path: Path, state: dict[str, Tensor]) -> int:
    """Copies a checkpoint into the tensors of `state`, and gives its step."""
    manifest = json.loads((path / "manifest.json").read_text())
    missing = set(state)
    for file in manifest["files"]:
        for name, saved in safetensors.torch.load_file(path / file).items():
            if name not in state or state[name].shape != saved.shape:
                raise InputError(f"{path} is of another model: this one has no {name} of shape {list(saved.shape)}")
            target = state[name]
            if isinstance(target, DTensor):
                saved = distribute_tensor(saved, target.device_mesh, target.placements, src_data_rank=None)
            target.copy_(saved)
            missing.remove(name)
    if missing:
        raise InputError(f"{path} is of another model: it has no {min(missing)}")
    return manifest["step"]


def check_finite(tensors: dict[str, Tensor]) -> None:
    """The last guard before a file: finite gradients can still overflow a weight."""
    for name, tensor in tensors.items():
        if tensor.is_floating_point() and not tensor.isfinite().all():
            raise RunStoppedError(f"{name} is not finite, so nothing was saved; a lower train.lr may help")


def _files(state: dict[str, Tensor]) -> Iterator[list[str]]:
    names: list[str] = []
    size = 0
    for name, tensor in state.items():
        if names and size + tensor.nbytes > FILE_BYTES:
            yield names
            names, size = [], 0
        names.append(name)
        size += tensor.nbytes
    yield names


def _write(file: Path, tensors: dict[str, Tensor]) -> str:
    check_finite(tensors)
    content = safetensors.torch.save(tensors)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(content)
    return hashlib.sha256(content).hexdigest()


def _fault(path: Path) -> str | None:
    """What is wrong with a checkpoint, if anything."""
    try:
        manifest = json.loads((path / "manifest.json").read_text())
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


def _read_cached(path: Path) -> Tensor | None:
    try:
        return safetensors.torch.load(path.read_bytes())["value"]
    except (FileNotFoundError, safetensors.SafetensorError):
        return None


def _write_cached(path: Path, value: Tensor) -> None:
    path.parent.mkdir(exist_ok=True)
    with atomic.writing(path) as draft:
        draft.write_bytes(safetensors.torch.save({"value": value.contiguous()}))
