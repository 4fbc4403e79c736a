"""The FP8 format (e4m3), and rounding to it in plain PyTorch."""

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
LARGEST = torch.finfo(FP8).max


def quantize_rows(x: Tensor, factors: Tensor | None) -> tuple[Tensor, Tensor]:
    x = x.float() if factors is None else x.float() * factors.T
    scales = x.abs().amax(1, keepdim=True).clamp_min(1e-30) / LARGEST
    return (x / scales).to(FP8), scales
