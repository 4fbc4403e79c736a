"""On which device and in which precision a model computes."""

import torch

from areno.recipe.schema import Model


def default_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def chosen_dtype(settings: Model, device: torch.device) -> torch.dtype:
    """What `model.dtype` means on this device."""
    if settings.dtype != "auto":
        return getattr(torch, settings.dtype)
    if device.type != "cuda":
        return torch.float32
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """Computes with float32 trainable weights in `dtype`. A cache of their casts would go stale in a CUDA graph."""
    half = dtype != torch.float32
    return torch.autocast(device.type, dtype if half else None, enabled=half, cache_enabled=False)
