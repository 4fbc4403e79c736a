"""Builds a model whose routed experts are in 4 bits. No more than one of their weights is ever in 16.

transformers cannot quantize an expert. So it builds the model with empty ones, and each is then filled on its own.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode

from areno import compat
from areno.engine.plan import class_name
from areno.engine.registry import plugin_for
from areno.errors import InputError
from areno.layers.experts import PROJECTIONS, Experts
from areno.layers.four_bit_experts import store_in_four_bits
from areno.models.folder.quantized import quantization_of
from areno.models.folder.weights import Weights, skeleton
from areno.ops.experts.four_bit import SMALLEST_BLOCK, FourBit, to_nf4
from areno.recipe import Recipe

log = logging.getLogger(__name__)

BYTES_PER_WEIGHT = 17 / 32
"""With the scales: two bytes for 64 weights in NF4, and one for 32 in MXFP4."""
_QUANTIZED_AT_ONCE = 2**24

Build = Callable[..., Any]
"""Makes the model from its `state_dict`."""


def experts_format(recipe: Recipe, config: Any) -> str | None:
    """The format, nf4 or mxfp4, if the run holds the model's routed experts in 4 bits, should it have any."""
    settings, plugin = recipe.model, plugin_for(config)
    stored = quantization_of(config) if settings.init == "pretrained" else {}
    if not (settings.quantize_experts and recipe.lora and plugin and plugin.expert_targets):
        return None
    if stored.get("quant_method") == "mxfp4" and (recipe.train.parallel != "fsdp" or compat.FSDP_TAKES_INTEGERS):
        return "mxfp4"
    return "nf4" if settings.quantize == "nf4" and not stored.get("load_in_4bit") else None


def is_wanted(recipe: Recipe, config: Any) -> bool:
    """Whether the model has to be built by `load` or `draw`."""
    if not (name := experts_format(recipe, config)):
        return False
    model = skeleton(config, recipe.model.trust_remote_code)
    if found := packable(model):
        log.info("the routed experts are held in %s", name.upper())
    elif _routed_experts(model):
        log.warning("the routed experts are not quantized, as their widths are not multiples of %d", SMALLEST_BLOCK)
    return bool(found)


def packable(model: Any) -> dict[str, nn.Module]:
    """The names of the weights that 4 bits can hold, each with its experts. A model on the meta device will do."""
    return {
        f"{path}.{name}": experts
        for path, experts in _routed_experts(model).items()
        if not any(size % SMALLEST_BLOCK for size in experts.down_proj.shape[1:])
        for name in PROJECTIONS
    }


def _routed_experts(model: Any) -> dict[str, Any]:
    roles = plugin.roles if (plugin := plugin_for(model.config)) else {}
    return {
        path: module for path, module in model.named_modules() if isinstance(roles.get(class_name(module)), Experts)
    }


def through_nf4(weight: Tensor, experts: Any) -> Tensor:
    """The values that training computes with, in the weight's own layout."""
    values = torch.empty_like(weight)
    for target, source in zip(values, weight, strict=True):
        rounded = to_nf4((source.T if experts.is_transposed else source).bfloat16()).unpacked()
        target.copy_(rounded.T if experts.is_transposed else rounded)
    return values


def load(
    source: Weights, build: Build, dtype: torch.dtype, device: torch.device, keep: Callable[[Tensor], Tensor] | None
) -> Any:
    """From a checkpoint. `keep` is as for `Tensors.read`."""
    owners, tensors = packable(source.model), source.tensors
    if missing := [name for name in owners if name not in source.group_of]:
        raise ValueError(f"it lacks {len(missing)} of the experts' weights, such as {missing[0]}")

    def packed(name: str) -> FourBit:
        group, experts = source.group_of[name], owners[name]
        if tensors.format and tensors.format.name == "MXFP4" and (parts := tensors.quantized.get(group.stored[0])):
            stored = tensors.stored(group.stored)  # [experts, out, in / 32, 16] and [experts, out, in / 32]
            codes, scales = stored[parts["values"]].flatten(-2), stored[parts["scales"]]
            weight = FourBit(codes, scales).to(device)
        else:
            weight = _nf4(source.read(name, torch.bfloat16), experts, device)
        experts_count, *sizes = source.model.get_parameter(name).shape
        if weight.shape != (expected := (experts_count, *(sizes[::-1] if experts.is_transposed else sizes))):
            raise ValueError(f"{name} has the shape {list(weight.shape)}, and the config gives it {list(expected)}")
        return weight

    theirs = {stored for name in owners for stored in source.group_of[name].stored}
    others = [name for name in tensors.names if name not in theirs and name not in source.unused]
    return _filled(owners, build, tensors.read(others, dtype, keep), packed)


def draw(like: Any, drawn: Callable[[], Any], build: Build) -> Any:
    """From the random weights that `drawn` would give by itself. `like` is that model on the meta device."""
    owners = packable(like)
    state, weights, device = _drawn_and_packed(owners, drawn)
    return _filled(owners, build, state, lambda name: weights.pop(name).to(device))


def _drawn_and_packed(
    owners: dict[str, nn.Module], drawn: Callable[[], Any]
) -> tuple[dict[str, Tensor], dict[str, FourBit], torch.device]:
    """The other weights and the experts' on the host, and where they were drawn. All layers' experts share a buffer."""
    buffers: dict[torch.Size, Tensor] = {}
    draws = _Draws()

    def in_buffer(experts: nn.Module, weight: nn.Parameter) -> nn.Parameter:
        shared = nn.Parameter(buffers.setdefault(weight.shape, weight.data))
        draws.owners[shared] = experts
        return shared

    with _replacing(owners, in_buffer), draws:
        model = drawn()
    if unseen := [name for name in owners if model.get_parameter(name) not in draws.packed]:
        raise InputError(f"model.init: areno cannot draw {unseen[0]} in 4 bits. Set model.quantize_experts to false")
    state = {name: tensor.cpu() for name, tensor in model.state_dict().items() if name not in owners}
    return state, {name: draws.packed[model.get_parameter(name)] for name in owners}, model.device


def _filled(
    owners: dict[str, nn.Module], build: Build, state: dict[str, Tensor],
    packed: Callable[[str], FourBit],
) -> Any:  # fmt: skip
    with _replacing(owners, lambda _, weight: nn.Parameter(weight.new_empty(0, 0, 0)) if weight.numel() else weight):
        model = build(state_dict=state | {name: torch.empty(0, 0, 0) for name in owners})
    for path in dict.fromkeys(name.rpartition(".")[0] for name in owners):
        store_in_four_bits(model.get_submodule(path), [packed(f"{path}.{name}") for name in PROJECTIONS])
    return model


def _nf4(weight: Tensor, experts: Any, device: torch.device) -> FourBit:
    """A few experts at a time, as quantizing takes ten times their bytes."""
    weight = weight.detach().mT if experts.is_transposed else weight.detach()
    parts = weight.split(max(_QUANTIZED_AT_ONCE // weight[0].numel(), 1))
    return FourBit(*map(torch.cat, zip(*(to_nf4(part.to(device, torch.bfloat16)) for part in parts), strict=True)))


@contextmanager
def _replacing(
    owners: dict[str, nn.Module], replace: Callable[[nn.Module, nn.Parameter], nn.Parameter]
) -> Iterator[None]:
    """Inside, experts like these get other weights than those that their class makes."""
    classes = {type(experts) for experts in owners.values()}

    def hook(module: nn.Module, name: str, weight: nn.Parameter) -> Any:
        return replace(module, weight) if type(module) in classes and name in PROJECTIONS else None

    with register_module_parameter_registration_hook(hook):
        yield


class _Draws(TorchFunctionMode):
    """Quantizes a weight in `owners` as soon as random values have been drawn into it."""

    def __init__(self) -> None:
        super().__init__()
        self.owners: dict[Tensor, nn.Module] = {}
        self.packed: dict[Tensor, FourBit] = {}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if getattr(function, "__name__", "").endswith(("normal_", "uniform_")) and result in self.owners:
            self.packed[result] = _nf4(result, self.owners[result], result.device).to("cpu")
        return result
