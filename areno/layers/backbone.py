"""The stack of layers. Its own forward still runs, and is told where the documents of packed rows begin."""

import inspect
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from areno.layers.attention.scaled_rope import longest_with_one_rope, rope_by_document
from areno.layers.role import Role, has_cache, role_of, stock
from areno.ops.attention.documents import Documents

_TEXT_ARGUMENTS = {
    *("input_ids", "inputs_embeds", "attention_mask", "position_ids", "labels"),
    *("use_cache", "return_dict", "output_attentions", "output_hidden_states", "output_router_logits"),
}


@dataclass(frozen=True)
class Positions:
    """`position_ids` dressed as a mask, to get through a model whose forward hands on nothing else."""

    position_ids: Tensor


class NoMask(dict[str, Tensor]):
    """No mask, dressed as a set of finished masks, which a wrapper hands on in place of building its own."""


@dataclass(frozen=True)
class Backbone(Role):
    """Passes on the keyword `documents`, which transformers hands down to every layer, for the roles that mix tokens.

    areno's own trainer gives the borders. Other trainers give `position_ids` that restart, and they follow from those.
    """

    name = "backbone"

    needs_masks: bool = False
    """Whether some attention layer is not ours, and needs transformers' masks."""

    def longest_continued(self, module: Any) -> float:
        return 0 if self.needs_masks else super().longest_continued(module)

    def forward(self, module: Any, *args: Any, **kwargs: Any) -> Any:
        kwargs = by_name(module, args, kwargs)
        if isinstance(mask := kwargs.get("attention_mask"), Positions):
            kwargs.update(attention_mask=None, position_ids=mask.position_ids)
        elif isinstance(mask, NoMask):
            kwargs["attention_mask"] = None
        positions, documents = kwargs.get("position_ids"), kwargs.pop("documents", None)
        if kwargs.get("attention_mask") is not None or has_cache(kwargs) or _wants_attentions(module, kwargs):
            return _run(module, kwargs, documents)
        inputs = kwargs.get("input_ids") if kwargs.get("inputs_embeds") is None else kwargs["inputs_embeds"]
        if inputs is None or (documents is None and positions is not None and positions.ndim != 2):
            return _run(module, kwargs, documents)

        if documents is None and positions is not None and "continuation" not in kwargs:
            documents = Documents.from_positions(positions.expand(inputs.shape[:2]))
        # One cache cannot serve several documents. Looking for borders waits for the GPU, but training never gets here.
        if _wants_cache(module, kwargs) and (documents is None or not documents.seq_idx.any()):
            return _run(module, kwargs, documents)
        kwargs.update(use_cache=False, documents=documents, attention_mask=self.mask(inputs))
        return _run(module, kwargs, documents)

    def longest_shared(self, module: Any) -> float:
        """transformers' masks know no branches, and a prefix cannot rotate for two lengths at once."""
        return 0 if self.needs_masks else longest_with_one_rope(module.config.get_text_config())

    def mask(self, inputs: Tensor) -> Any:
        """transformers builds no mask when it is given a 4-D one. This one is empty: to use it would be an error."""
        return None if self.needs_masks else torch.empty(len(inputs), 1, 0, 0, device=inputs.device)


@dataclass(frozen=True)
class IndexedBackbone(Backbone):
    """For a stack that would read even a 4-D mask to prepare its indexers. It gets finished masks, all None."""

    def mask(self, inputs: Tensor) -> Any:
        return None if self.needs_masks else defaultdict(lambda: None)


@dataclass(frozen=True)
class WrappedBackbone(Backbone):
    """The module that holds the towers and the language model. On text, it leaves the masks to the latter's role."""

    name = "wrapper"

    def forward(self, module: Any, *args: Any, **kwargs: Any) -> Any:
        kwargs = by_name(module, args, kwargs)
        given = {name for name, value in kwargs.items() if value is not None} - _TEXT_ARGUMENTS
        has_media = not given.isdisjoint(inspect.signature(type(module).forward).parameters)
        if has_media or role_of(module.get_decoder()) is None:  # an image may need masks and positions of its own
            kwargs.pop("documents", None)
            return stock(module)(**kwargs)
        return super().forward(module, **kwargs)

    def mask(self, inputs: Tensor) -> Any:
        return NoMask()


def by_name(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a call to the module's forward, all as keywords."""
    if not args:
        return kwargs
    names = list(inspect.signature(type(module).forward).parameters)[1:]
    return {**dict(zip(names, args, strict=False)), **kwargs}


def _run(module: Any, kwargs: dict[str, Any], documents: Documents | None) -> Any:
    if has_cache(kwargs) or kwargs.get("use_cache"):  # the steps that follow a cache take transformers' frequencies
        return stock(module)(**kwargs)
    with rope_by_document(module, kwargs, documents):
        return stock(module)(**kwargs)


def _wants_cache(module: Any, kwargs: dict[str, Any]) -> bool:
    asked, by_default = kwargs.get("use_cache"), getattr(module.config.get_text_config(), "use_cache", False)
    return by_default and not module.training if asked is None else asked


def _wants_attentions(module: Any, kwargs: dict[str, Any]) -> bool:
    if wanted := kwargs.get("output_attentions") or module.config.output_attentions:
        kwargs["use_cache"] = kwargs.get("use_cache") or False  # with a cache, transformers' masks ignore the borders
    return bool(wanted)
