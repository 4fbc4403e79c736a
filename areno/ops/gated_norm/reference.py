"""The gated RMS norm in plain PyTorch."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from areno.ops.backend import widen

GATES: dict[str, Callable[[Tensor], Tensor]] = {"silu": F.silu, "sigmoid": torch.sigmoid}


class Norm(NamedTuple):
    eps: float
    group_size: int
    before_gate: bool
    gate: str = "silu"
    """A key of `GATES`."""


def gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor | None, norm: Norm) -> Tensor:
    opening = GATES[norm.gate](widen(gate))
    if weight is None:
        return (x * opening).to(x.dtype)
    groups = widen(x) if norm.before_gate else x * opening
    groups = groups.unflatten(-1, (x.shape[-1] // norm.group_size, norm.group_size))
    y = groups * torch.rsqrt(groups.square().mean(-1, keepdim=True) + norm.eps)
    y = (y * weight.view(-1, norm.group_size)).flatten(-2)
    return (y * opening if norm.before_gate else y).to(x.dtype)
