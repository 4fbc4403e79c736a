"""Rope whose frequencies depend on the sequence's length: LongRoPE and dynamic NTK scaling.

transformers takes that length from the whole batch, and reads it on the host. A short document would then rotate
differently beside a long one, and no CUDA graph could be captured. Here each token gets the frequencies of its own
document's length, and the module's own forward turns them into tables.
"""

import copy
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from areno.compat import tree_map_only
from areno.layers.role import stock
from areno.ops.attention.documents import Documents

BY_LENGTH = ("longrope", "dynamic")


@contextmanager
def rope_by_document(stack: Any, inputs: Mapping[str, Any], documents: Documents | None) -> Iterator[None]:
    """For one forward pass on `inputs` through a stack of layers. It does nothing to any other kind of rope."""
    rotary = getattr(stack, "rotary_emb", None)
    if not _depends_on_length(rotary) or "rotary_emb" in vars(stack):
        yield
        return
    vars(stack)["rotary_emb"] = _ByDocument(rotary, inputs, documents)  # which hides the submodule of that name
    try:
        yield
    finally:
        del vars(stack)["rotary_emb"]


def rope_changes_by(config: Any, length: int) -> bool:
    """Whether a sequence of this length has other frequencies than a short one."""
    return length > longest_with_one_rope(config)


def longest_with_one_rope(config: Any) -> float:
    """The length up to which all sequences have the same frequencies."""
    settings, limits = getattr(config, "rope_parameters", None) or {}, [math.inf]
    for own in [settings, *(of_type for of_type in settings.values() if isinstance(of_type, dict))]:
        if own.get("rope_type") == "longrope":
            limits.append(own["original_max_position_embeddings"])
        if own.get("rope_type") == "dynamic":
            limits.append(config.max_position_embeddings)
    return min(limits)


def _depends_on_length(rotary: Any) -> bool:
    kinds = getattr(rotary, "rope_type", None)
    return any(kind in BY_LENGTH for kind in (kinds.values() if isinstance(kinds, dict) else [kinds]))


class _ByDocument:
    """Stands in for the rotary module."""

    def __init__(self, rotary: Any, inputs: Mapping[str, Any], documents: Documents | None) -> None:
        self.rotary, self.inputs, self.documents = rotary, inputs, documents

    def __getattr__(self, name: str) -> Any:
        return getattr(self.rotary, name)

    @torch.compiler.disable
    def __call__(self, x: Tensor, position_ids: Tensor, layer_type: str | None = None) -> Any:
        rotary, options = self.rotary, {} if layer_type is None else {"layer_type": layer_type}
        if (rotary.rope_type[layer_type] if layer_type else rotary.rope_type) not in BY_LENGTH:
            return rotary(x, position_ids, **options)
        positions = position_ids.expand(*position_ids.shape[:-2], *x.shape[:2])  # an image's axes may come first
        lengths = _lengths(positions.reshape(-1, *x.shape[:2]).amax(0), self.inputs, self.documents)
        if "long_mscale" in rotary.config.rope_parameters:  # Phi-MoE's own forward goes by the largest position
            context = rotary.config.rope_parameters["original_max_position_embeddings"]
            both = zip(rotary(x, positions), rotary(x, positions.clamp(max=context - 1)), strict=True)
            return tuple(torch.where(lengths[..., None] > context, long, short) for long, short in both)
        frequencies = _frequencies(rotary, layer_type, lengths.reshape(-1, 1))
        of_each_token = torch.vmap(partial(_tables, rotary, x, options), in_dims=(0, -1))
        tables = of_each_token(frequencies, positions.flatten(-2)[..., None, None, :])
        return tree_map_only(Tensor, lambda table: table.reshape(*x.shape[:2], -1), tables)


def _lengths(positions: Tensor, inputs: Mapping[str, Any], documents: Documents | None) -> Tensor:
    """[batch, length]: one more than the last position in each token's document, not counting padding."""
    mask = inputs.get("attention_mask")
    if isinstance(mask, Tensor) and mask.shape == positions.shape:
        counted = mask.bool().cumsum(1) - 1 if inputs.get("position_ids") is None else positions
        positions = counted * mask.bool()
    owners = torch.zeros_like(positions) if documents is None else documents.seq_idx.long()
    return torch.zeros_like(positions).scatter_reduce(1, owners, positions, "amax").gather(1, owners) + 1


def _frequencies(rotary: Any, layer_type: str | None, lengths: Tensor) -> Tensor:
    """[tokens, pairs], from [tokens, 1]."""
    config, prefix = rotary.config, f"{layer_type}_" if layer_type else ""
    settings = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    original = getattr(rotary, f"{prefix}original_inv_freq").to(lengths.device).float()
    if settings["rope_type"] == "dynamic":
        stretch = 1 + settings["factor"] * (lengths / config.max_position_embeddings - 1).clamp(min=0)
        return original * stretch ** -torch.linspace(0, 1, len(original), device=lengths.device)
    context = settings["original_max_position_embeddings"]
    # They are kept, because a copy from the host cannot be part of a CUDA graph.
    kept, key = vars(rotary).setdefault("long_frequencies", {}), (layer_type, lengths.device)
    if key not in kept:
        kept[key], _ = ROPE_INIT_FUNCTIONS["longrope"](config, seq_len=context + 1, layer_type=layer_type)
        kept[key] = kept[key].to(lengths.device)
    return torch.where(lengths > context, kept[key], original)


def _tables(rotary: Any, x: Tensor, options: dict[str, str], frequencies: Tensor, position: Tensor) -> Any:
    """Those of one token, from a copy of the module that has these frequencies and takes them to be fixed."""
    fixed, layer_type = copy.copy(rotary), options.get("layer_type")
    if layer_type is None:
        vars(fixed).update(rope_type="default", inv_freq=frequencies)
    else:
        vars(fixed).update({"rope_type": {layer_type: "default"}, f"{layer_type}_inv_freq": frequencies})
    return stock(fixed)(x, position, **options)
