"""The gated RMS norm in plain PyTorch."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from areno.ops.backend import widen


class Norm(NamedTuple):
    eps: float
    group_size: int
    before_gate: bool


def gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor | None, norm: Norm) -> Tensor:
    opening = F.silu(widen(gate))
    if weight is None:
        return (x * opening).to(x.dtype)
    groups = widen(x) if norm.before_gate else x * opening
    groups = groups.unflatten(-1, (x.shape[-1] // norm.group_size, norm.group_size))
    y = (groups * torch.rsqrt(groups.square().mean(-1, keepdim=True) + norm.eps)).flatten(-2) * weight
    return (y * opening if norm.before_gate else y).to(x.dtype)
