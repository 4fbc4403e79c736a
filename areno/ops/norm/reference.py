"""RMS norm in plain PyTorch."""

import torch
from torch import Tensor

from areno.ops.backend import widen


def rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
    wide = widen(x)
    factor = widen(weight) + offset if offset else weight
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * factor).to(x.dtype)
