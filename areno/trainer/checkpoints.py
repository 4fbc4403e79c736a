"""Saving and restoring a run's state. Every process takes part, and the first one reads and writes the folder."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from areno.errors import InputError
from areno.ops.update import exact
from areno.runs import atomic, checkpoint
from areno.runs.claim import foreign_in
from areno.runs.folder import RunFolder
from areno.trainer.distributed.devices import Devices, whole
from areno.trainer.optim.guard import GuardedOptimizer
from areno.trainer.released import current_name


class Checkpoints:
    def __init__(self, folder: RunFolder, devices: Devices, keep: int) -> None:
        self.folder, self.devices, self.keep = folder, devices, keep

    def save(self, step: int, state: dict[str, Tensor]) -> None:
        """Older checkpoints are pruned only when the new one is whole."""
        path, digests = self.folder.path / "checkpoints" / f"step-{step}", {}
        try:
            for number, names in enumerate(checkpoint.names_by_file(state)):
                tensors = {name: whole(state[name].detach()).cpu().contiguous() for name in names}
                digests.update(self.devices.on_main(partial(checkpoint.write_tensors, path, number, tensors)))
            self.devices.on_main(partial(self._publish, path, step, digests))
        finally:
            if self.devices.is_main:
                atomic.discard(atomic.aside(path))

    def latest(self) -> Path | None:
        return self.devices.on_main(partial(checkpoint.latest, self.folder))

    def once(self, name: str, compute: Callable[[], Tensor]) -> Tensor:
        """`compute()`, or its result from an earlier start of this run."""
        path = self.folder.path / "cache" / f"{name}.safetensors"
        value = self.devices.on_main(partial(_read_cached, path))
        if value is None:
            value = compute()
            self.devices.on_main(partial(_write_cached, path, value))
        return value

    def _publish(self, path: Path, step: int, digests: dict[str, str]) -> None:
        checkpoint.publish(path, step, digests)
        for old in self.folder.checkpoints[: -self.keep]:
            if not foreign_in(old):
                atomic.remove(old)


def restore(path: Path, optimizer: GuardedOptimizer, model: nn.Module) -> int:
    """Copies a checkpoint into the weights and the optimiser's state, and gives its step."""
    _copy(path, model, optimizer.state(), "")
    optimizer.reset_counts()
    return checkpoint.step_of(path)


@torch.no_grad()
def restore_weights(path: Path, model: nn.Module) -> None:
    """Into a model whose trainable weights are in float32, however the run stored them."""
    weights = {f"weight/{name}": weight for name, weight in model.named_parameters() if weight.requires_grad}
    _copy(path, model, weights, "weight/")
    for saved_name, saved in checkpoint.read_tensors(path):
        if saved_name.startswith("remainder/"):
            weight = weights[saved_name.replace("remainder/", "weight/", 1)]
            weight.copy_(exact(weight, saved.to(weight.device)))


@torch.no_grad()
def _copy(path: Path, model: nn.Module, state: Mapping[str, Tensor], prefix: str) -> None:
    """`state` must have a place for just those of the checkpoint's tensors whose names start with `prefix`."""
    missing = set(state)
    for saved_name, saved in checkpoint.read_tensors(path):
        if not saved_name.startswith(prefix) or (name := current_name(model, saved_name)) is None:
            continue
        if name not in state or state[name].shape != saved.shape:
            raise InputError(f"{path} is of another model: this one has no {name} of shape {list(saved.shape)}")
        target = state[name]
        if isinstance(target, DTensor):
            saved = distribute_tensor(saved, target.device_mesh, target.placements, src_data_rank=None)
        target.copy_(saved)
        missing.remove(name)
    if missing:
        raise InputError(f"{path} is of another model: it has no {min(missing)}")


def _read_cached(path: Path) -> Tensor | None:
    try:
        return safetensors.torch.load(path.read_bytes())["value"]
    except (FileNotFoundError, safetensors.SafetensorError):
        return None


def _write_cached(path: Path, value: Tensor) -> None:
    path.parent.mkdir(exist_ok=True)
    with atomic.writing(path) as draft:
        draft.write_bytes(safetensors.torch.save({"value": value.contiguous()}))
