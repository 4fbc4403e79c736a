"""Frozen weights in fewer bits."""

import logging
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from transformers import BitsAndBytesConfig
from transformers.pytorch_utils import Conv1D
from transformers.quantizers import AutoHfQuantizer

from areno.engine.registry import unwrapped
from areno.engine.wrappers import text_modules
from areno.errors import InputError
from areno.layers.fp8 import Fp8Linear
from areno.models.folder.quantized import drop_quantization, quantization_of
from areno.models.folder.weights import skeleton
from areno.models.four_bit_experts import experts_format, packable, through_nf4
from areno.ops.frozen.fp8 import quantize_rows
from areno.recipe import Recipe

Rounding = Callable[[Tensor], Tensor]


def is_dequantized(recipe: Recipe, config: Any) -> bool:
    """Whether the checkpoint is quantized, and loaded as plain weights. Those of bitsandbytes can stay under LoRA."""
    stored = quantization_of(config)
    if stored.get("load_in_4bit") or stored.get("load_in_8bit"):
        same = ("none", "nf4") if stored.get("load_in_4bit") else ("none",)
        return not recipe.lora or recipe.model.quantize not in same or recipe.train.parallel == "fsdp"
    return stored.get("quant_method") in ("fp8", "mxfp8", "mxfp4")


def nf4_config(dtype: torch.dtype, **options: Any) -> BitsAndBytesConfig:
    if find_spec("bitsandbytes") is None:
        raise InputError("model.quantize: nf4 needs bitsandbytes. Run `pip install bitsandbytes`")
    logging.getLogger("bitsandbytes").setLevel(logging.NOTSET)  # its warnings concern this run
    return BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype,
        **options,
    )  # fmt: skip


def quantize_fp8(model: Any) -> None:
    """Turns frozen linear layers to FP8, but not the head or routers. Comes after `add_lora` and before `patch`."""
    root = unwrapped(model)
    device = root.get_input_embeddings().weight.device
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 9):
        raise InputError(
            f"model.quantize: fp8 needs an Ada, Hopper or later GPU, and this is {torch.cuda.get_device_name(device)}. "
            "Use nf4 to save memory"
        )
    for path in _fp8_layers(root):
        root.set_submodule(path, Fp8Linear(root.get_submodule(path)))


def rounding_of(recipe: Recipe, config: Any, dtype: torch.dtype) -> dict[str, Rounding]:
    """For each weight that `model.quantize` stores in fewer bits: from its values to those that training computes with.

    An adapter has learnt to go with those, so an export adds it to them and not to the original ones.
    """
    is_stored_so = recipe.model.init == "pretrained" and quantization_of(config) and not is_dequantized(recipe, config)
    if recipe.model.quantize == "none" or is_stored_so:
        return {}
    model = skeleton(config, recipe.model.trust_remote_code).requires_grad_(False)
    if recipe.model.quantize == "fp8":
        return {f"{path}.weight": partial(_through_fp8, dtype=dtype) for path in _fp8_layers(model)}
    before = text_modules(model)
    experts = packable(model) if experts_format(recipe, config) == "nf4" else {}
    drop_quantization(model.config)
    AutoHfQuantizer.from_config(nf4_config(dtype), pre_quantized=False).preprocess_model(model, device_map={"": "cpu"})
    return {name: partial(through_nf4, experts=owner) for name, owner in experts.items()} | {
        f"{path}.weight": partial(_through_nf4, dtype=dtype, transposed=isinstance(layer, Conv1D))
        for path, layer in before.items()
        if model.get_submodule(path) is not layer
    }


def _through_fp8(weight: Tensor, dtype: torch.dtype) -> Tensor:
    values, scales = quantize_rows(weight.to(dtype))
    return values.float() * scales


def _through_nf4(weight: Tensor, dtype: torch.dtype, transposed: bool) -> Tensor:
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    rows = (weight.T if transposed else weight).to(dtype).contiguous()
    rounded = dequantize_4bit(*quantize_4bit(rows, blocksize=64, compress_statistics=True, quant_type="nf4")).float()
    return rounded.T if transposed else rounded


def _fp8_layers(root: Any) -> list[str]:
    spared = set(root.get_output_embeddings().modules())
    return [path for path, layer in text_modules(root).items() if layer not in spared and _suits_fp8(path, layer)]


def _suits_fp8(path: str, layer: nn.Module) -> bool:
    if type(layer) is not nn.Linear or layer.weight.requires_grad or "lora_" in path:
        return False
    return not path.endswith(("router", ".gate")) and layer.in_features % 16 == 0 and layer.out_features % 16 == 0
