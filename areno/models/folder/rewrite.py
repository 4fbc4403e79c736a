"""Writes a checkpoint's tensors again, under their stored names, with new values for some. It holds one shard."""

import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from areno import compat
from areno.engine.wrappers import path_of
from areno.models.folder.source import INDEX, WEIGHTS
from areno.models.folder.weights import Group, Read, Weights

SHARD_BYTES = 2 * 10**9


@dataclass(frozen=True)
class Rewrite:
    source: Weights
    changed: Collection[str]
    """The weights that have new values. Those that the source does not store are added."""
    values: Read
    dtype: torch.dtype
    keeps_quantized: bool = False
    """Whether quantized weights are copied as they are. None of them can then be among the changed."""

    def write(self, folder: Path) -> None:
        shards: list[list[str]] = []
        shard: dict[str, Tensor] = {}
        total = 0

        def flush() -> None:
            save_file(shard, folder / f"{len(shards)}.part", {"format": "pt"})
            shards.append(list(shard))
            shard.clear()

        held = 0
        for name, tensor in self._tensors():
            if shard and held + tensor.nbytes > SHARD_BYTES:
                flush()
                held = 0
            shard[name] = tensor
            held, total = held + tensor.nbytes, total + tensor.nbytes
        flush()
        _name_shards(folder, shards, total)

    def read(self, name: str) -> Tensor:
        """What a reader of the written folder should find."""
        name = name if name in self.changed else self.source.tied.get(name, name)
        group = self.source.group_of.get(name) or Group([name], [name])
        value = self.values(name) if name in self.changed else self.source.read(name)
        if self.keeps_quantized and group.stored[0] in self.source.tensors.quantized:
            return value
        return self._rounded(value, group.stored[0], group).to(value.dtype)

    def _tensors(self) -> Iterator[tuple[str, Tensor]]:
        source = self.source
        added = [Group([name], [name]) for name in sorted(self.changed) if name not in source.group_of]
        for group in [*source.groups, *added, *(Group([name], []) for name in source.unused)]:
            if self._has_changed(group):
                found = source.as_stored(
                    group, lambda name: (self.values if name in self.changed else source.read)(name)
                )
            elif self.keeps_quantized and group.stored[0] in source.tensors.quantized:
                yield from source.tensors.stored(group.stored).items()
                continue
            else:
                found = source.tensors.read(group.stored)
            for name in list(found):  # as copies, since safetensors refuses tensors that share memory
                yield name, self._rounded(found.pop(name), name, group).clone(memory_format=torch.contiguous_format)

    def _has_changed(self, group: Group) -> bool:
        return any(name in self.changed for name in group.names)

    def _rounded(self, tensor: Tensor, stored: str, group: Group) -> Tensor:
        """To `dtype`, but a tensor that did not change is never widened, and one that needs float32 never narrowed."""
        if not tensor.is_floating_point():
            return tensor
        before = self.source.tensors.dtypes.get(stored)
        is_exception = before == torch.float32 and self._usual_dtype != torch.float32
        dtype = torch.float32 if is_exception or not self._exact.isdisjoint(group.names) else self.dtype
        is_carried = before is not None and before.itemsize < dtype.itemsize and not self._has_changed(group)
        return tensor.to(before if is_carried else dtype)

    @cached_property
    def _usual_dtype(self) -> torch.dtype | None:
        model = self.source.model
        name = f"{path_of(model, model.get_input_embeddings())}.weight"
        group = self.source.group_of.get(self.source.tied.get(name, name))
        return self.source.tensors.dtypes.get(group.stored[0]) if group else torch.float32

    @cached_property
    def _exact(self) -> set[str]:
        """The buffers, and the weights that the class loads in float32 whatever dtype is asked for."""
        model = self.source.model
        kept = compat.kept_in_float32(model)
        weights = (name for name in model.state_dict() if any(part in name for part in kept))
        return {*weights, *dict(model.named_buffers())}


def _name_shards(folder: Path, shards: list[list[str]], size: int) -> None:
    """Their names say how many there are, which is known only at the end."""
    count = len(shards)
    files = [WEIGHTS] if count == 1 else [f"model-{n + 1:05}-of-{count:05}.safetensors" for n in range(count)]
    for number, file in enumerate(files):
        (folder / f"{number}.part").rename(folder / file)
    if count > 1:
        places = {name: file for file, names in zip(files, shards, strict=True) for name in names}
        index = {"metadata": {"total_size": size}, "weight_map": places}
        (folder / INDEX).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n", encoding="utf-8")
