"""A model of any size, run in float32 on the CPU. A layer holds its weights only while it is called."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from functools import lru_cache
from typing import Any

import torch
from accelerate import init_empty_weights
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import AuxiliaryTrainingWrapper
from torch import Tensor, nn

from areno.engine import auto_class
from areno.export import ExportError
from areno.models.folder.weights import Read
from areno.models.load import stop_router_loss


class Streamed:
    """`model` is in the published class, and PEFT can adapt it. None of its weights is tied to another."""

    def __init__(self, config: Any, read: Read, trust_remote_code: bool, whole: bool = False) -> None:
        with init_empty_weights(include_buffers=False):  # some buffers, such as rotary frequencies, are never stored
            options = {"dtype": torch.float32, "trust_remote_code": trust_remote_code}
            self.model = auto_class(config).from_config(deepcopy(config), **options).eval()
        stop_router_loss(self.model)
        self._read = read
        self._layers = [] if whole else list(_layers(self.model, config.get_text_config().vocab_size))
        self._names: dict[Tensor, str] = {}
        self._absent: set[Tensor] = set()
        inside = tuple(f"{path}." for path in self._layers)
        for name, empty in self.model.state_dict(keep_vars=True).items():
            is_absent = isinstance(empty, nn.Parameter) and empty.ndim > 1 and name.startswith(inside)
            value = _placeholder(empty) if is_absent else self._checked(name, empty)
            if isinstance(empty, nn.Parameter):
                value = nn.Parameter(value, requires_grad=False)
                self._names[value] = name
                self._absent |= {value} if is_absent else set()
            owner, _, attribute = name.rpartition(".")
            setattr(self.model.get_submodule(owner), attribute, value)
        self._merged_layer = lru_cache(1)(self._merge)

    @contextmanager
    def tied(self) -> Iterator[Any]:
        """The model to load an adapter into. PEFT looks for the tie between the head and the embeddings as it loads."""
        head = self.model.get_output_embeddings()
        own = head.weight
        if getattr(self.model.config.get_text_config(), "tie_word_embeddings", False):
            head.weight = self.model.get_input_embeddings().weight
        try:
            yield self.model
        finally:
            head.weight = own

    @torch.no_grad()
    def logits(self, ids: list[int]) -> Tensor:
        """[tokens, vocabulary]"""
        inputs = {"input_ids": torch.tensor([ids]), "use_cache": False}
        with ExitStack() as hooks:
            for layer in map(self.model.get_submodule, self._layers):
                hooks.enter_context(layer.register_forward_pre_hook(lambda layer, _: self._load(layer.parameters())))
                hooks.enter_context(layer.register_forward_hook(lambda layer, *_: self._drop(layer.parameters())))
            logits = self.model.eval()(**inputs).logits[0]
        if logits.isnan().any():  # the class uses a layer's weights without calling it, and so needs them all at once
            self._load(self._absent)
            logits = self.model(**inputs).logits[0]
            self._drop(self._absent)
        return logits

    def adapted(self) -> dict[str, str | None]:
        """The weights that an adapter changes, with the path of the layer that wraps each, if any does."""
        found: dict[str, str | None] = {}
        for path, layer in self.model.named_modules(remove_duplicate=False):
            if isinstance(layer, BaseTunerLayer | AuxiliaryTrainingWrapper):
                for weight in self._names.keys() & layer.parameters():
                    found.setdefault(self._names[weight], path)
        for weight, name in self._names.items():  # an adapter can also bring biases of its own
            if name.endswith(".bias") and weight not in self._absent and not torch.equal(weight, self._read(name)):
                found.setdefault(name, None)
        return found

    def merged(self, name: str, wrapper: str | None) -> Tensor:
        """One of `adapted`, with the adapter folded in."""
        if wrapper is None:
            return self.model.get_parameter(name).clone()
        return self._merged_layer(wrapper)[name.removeprefix(f"{wrapper}.")]

    @torch.no_grad()
    def _merge(self, path: str) -> dict[str, Tensor]:
        """PEFT merges a copy of the layer, which has the real weights and shares all else."""
        self._merged_layer.cache_clear()
        layer = self.model.get_submodule(path)
        copies: dict[int, Any] = {id(weight): weight for weight in self.model.parameters()}
        for weight in self._names.keys() & layer.parameters():
            value = self._read(self._names[weight]) if weight in self._absent else weight.clone()
            copies[id(weight)] = nn.Parameter(value, requires_grad=False)
        return _folded(deepcopy(layer, copies)).state_dict()

    def _load(self, weights: Iterable[Tensor]) -> None:
        for weight in self._absent.intersection(weights):
            weight.data = self._checked(self._names[weight], weight)

    def _drop(self, weights: Iterable[Tensor]) -> None:
        for weight in self._absent.intersection(weights):
            weight.data = _placeholder(weight)

    def _checked(self, name: str, like: Tensor) -> Tensor:
        if (value := self._read(name)).shape != like.shape:
            raise ExportError(f"{name} has the shape {list(value.shape)}, and the config gives it {list(like.shape)}")
        return value


def _folded(layer: Any) -> Any:
    """The plain layer, with its adapter in its weights. On a tied head, an adapter may lie over added tokens' rows."""
    if isinstance(inner := getattr(layer, "base_layer", None), AuxiliaryTrainingWrapper):
        layer.base_layer = _folded(inner)
    if hasattr(layer, "unload_and_optionally_merge_module"):
        return layer.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
    layer.merge()
    return layer.get_base_layer()


def _placeholder(like: Tensor) -> Tensor:
    """Takes no memory, and spoils any result that it enters. On the meta device, the adapter would follow it there."""
    return torch.tensor(torch.nan).expand(like.shape)


def _layers(module: nn.Module, vocabulary: int, prefix: str = "") -> Iterator[str]:
    """The paths of what is large: the layers of each stack, the embeddings and the head."""
    for name, child in module.named_children():
        rows = getattr(child, "num_embeddings", None) or getattr(child, "out_features", None)
        if isinstance(module, nn.ModuleList) or rows == vocabulary:
            yield prefix + name
        else:
            yield from _layers(child, vocabulary, f"{prefix}{name}.")
