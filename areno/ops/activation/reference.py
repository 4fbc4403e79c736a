"""The activations in plain PyTorch."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from areno.ops.backend import widen

FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "sigmoid": torch.sigmoid,
    "softplus": F.softplus,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu2": lambda x: F.relu(x).square(),
}


class Gate(NamedTuple):
    """activation(min(gate, limit)) · (clamp(up, -limit, limit) + shift)"""

    activation: str
    limit: float | None = None
    shift: float = 0.0
    interleaved: bool = False
    """Whether the last dimension alternates gate and up, instead of holding one half of each."""


def activate(x: Tensor, activation: str) -> Tensor:
    return FUNCTIONS[activation](widen(x)).to(x.dtype)


def activate_and_mul(x: Tensor, form: Gate) -> Tensor:
    gate, up = widen(x).unflatten(-1, (-1, 2) if form.interleaved else (2, -1)).unbind(-1 if form.interleaved else -2)
    if form.limit is not None:
        gate, up = gate.clamp(max=form.limit), up.clamp(-form.limit, form.limit)
    if form.shift:
        up = up + form.shift
    return (FUNCTIONS[form.activation](gate) * up).to(x.dtype)
