"""Frozen weights in fewer bits."""

from typing import Any

import torch
from torch import nn

from areno.engine.registry import unwrapped
from areno.engine.wrappers import text_modules
from areno.errors import InputError
from areno.layers.fp8 import Fp8Linear


def quantize_fp8(model: Any) -> None:
    """Turns frozen linear layers to FP8, but not the head or routers. Comes after `add_lora` and before `patch`."""
    root = unwrapped(model)
    head, device = root.get_output_embeddings(), root.get_input_embeddings().weight.device
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 9):
        raise InputError(
            f"model.quantize: fp8 needs an Ada, Hopper or later GPU, and this is {torch.cuda.get_device_name(device)}. "
            "Use nf4 to save memory"
        )
    spared = set(head.modules())
    for path in [path for path, layer in text_modules(root).items() if layer not in spared and _suits_fp8(path, layer)]:
        root.set_submodule(path, Fp8Linear(root.get_submodule(path)))


def _suits_fp8(path: str, layer: nn.Module) -> bool:
    if type(layer) is not nn.Linear or layer.weight.requires_grad or "lora_" in path:
        return False
    return not path.endswith(("router", ".gate")) and layer.in_features % 16 == 0 and layer.out_features % 16 == 0
