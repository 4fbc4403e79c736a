"""A checkpoint's tensors under the model's names.

transformers renames tensors as it loads them, and rearranges some: it stacks the experts, or splits a fused projection.
Both directions here come from its rules for loading. Its rules for saving do not always give the stored form back.
"""

from collections import defaultdict
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from areno import compat
from areno.engine import auto_class
from areno.models.folder.quantized import format_of
from areno.models.folder.source import weight_files
from areno.models.folder.tensors import Tensors
from areno.recipe.schema import Model

Read = Callable[[str], Tensor]
"""Gives a weight by the model's name for it, as a tensor that the caller may change."""

_SCATTERED_AT_ONCE = 2**24


@dataclass(frozen=True)
class Group:
    """Stored tensors, and the weights that hold the same numbers. Most are one of each, and need no `convert`."""

    stored: list[str]
    names: list[str]
    convert: Callable[[dict[str, Tensor]], dict[str, Tensor]] | None = None


class Weights:
    def __init__(self, source: Model, config: Any) -> None:
        self.model = skeleton(config, source.trust_remote_code)
        self.tensors = Tensors(weight_files(source), format_of(config, source.name))
        self.groups = [Group(*rule) for rule in compat.loading_rules(self.model, self.tensors.names)]
        self.group_of = {name: group for group in self.groups for name in group.names}
        self.unused = sorted(set(self.tensors.names).difference(*(group.stored for group in self.groups)))
        """Stored tensors for which the class has no place, such as the layers for multi-token prediction."""

        state, ties = self.model.state_dict(keep_vars=True), defaultdict(list)
        for name in self.group_of:
            ties[state[name]].append(name)
        absent = [name for name in state if name not in self.group_of]
        self.tied = {name: ties[state[name]][0] for name in absent if state[name] in ties}
        """For a weight that is not stored, the stored one that it is tied to."""
        self.missing = [name for name in absent if name not in self.tied]

    def read(self, name: str, dtype: torch.dtype = torch.float32) -> Tensor:
        """Floats come in `dtype`."""
        name = self.tied.get(name, name)
        group = self.group_of[name]
        stored = self.tensors.read(group.stored, dtype)
        found = group.convert(stored)[name] if group.convert else stored[group.stored[0]]
        return found.to(dtype) if found.is_floating_point() else found

    def as_stored(self, group: Group, read: Read) -> dict[str, Tensor]:
        """New values for a group's weights, under the stored names and in the stored shapes.

        A conversion only moves numbers. So to convert the place of each number shows where it goes back to.
        """
        if not group.convert:
            return {group.stored[0]: read(group.names[0])}
        shapes = {name: tensor.shape for name, tensor in self.tensors.read(group.stored, torch.bfloat16).items()}
        sizes = [shape.numel() for shape in shapes.values()]

        def cut(flat: Tensor) -> dict[str, Tensor]:
            return {name: piece.view(shapes[name]) for name, piece in zip(shapes, flat.split(sizes), strict=True)}

        count = sum(sizes)
        origins = group.convert(cut(torch.arange(count, dtype=torch.int32 if count < 2**31 else torch.int64)))
        values = torch.full([count], torch.nan)
        for name, places in origins.items():
            pieces = (x.flatten().split(_SCATTERED_AT_ONCE) for x in (places, read(name)))
            for where, piece in zip(*pieces, strict=True):
                values[where] = piece.float()
        if values.isnan().any():
            raise ValueError(f"{group.names[0]} cannot be put back into the tensors that it was loaded from")
        return cut(values)


def skeleton(config: Any, trust_remote_code: bool = False) -> Any:
    """The model in its published class, without weights."""
    with torch.device("meta"):
        return auto_class(config).from_config(deepcopy(config), trust_remote_code=trust_remote_code)
