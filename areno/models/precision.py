"""On which device and in which precision a model computes."""

import torch

from areno.errors import InputError
from areno.recipe.schema import Model, Recipe


def default_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def chosen_dtype(settings: Model, device: torch.device) -> torch.dtype:
    """What `model.dtype` means on this device."""
    if settings.dtype != "auto":
        return getattr(torch, settings.dtype)
    if device.type != "cuda":
        return torch.float32
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


def chosen_storage(recipe: Recipe, dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """What `train.storage` means for a model that computes in `dtype`. Only a GPU has the fast update for bfloat16."""
    if recipe.train.storage == "bfloat16" and dtype != torch.bfloat16:
        raise InputError(f"train.storage: bfloat16 needs `model.dtype: bfloat16`, and here `auto` means {dtype}")
    if recipe.train.storage != "auto":
        return getattr(torch, recipe.train.storage)
    # Added streams are always in float32, and FSDP takes one dtype.
    is_wide = recipe.lora or (recipe.model.hyper_connections and recipe.train.parallel == "fsdp")
    return torch.bfloat16 if dtype == torch.bfloat16 and device.type == "cuda" and not is_wide else torch.float32


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """Computes with float32 trainable weights in `dtype`. A cache of their casts would go stale in a CUDA graph."""
    half = dtype != torch.float32
    return torch.autocast(device.type, dtype if half else None, enabled=half, cache_enabled=False)
