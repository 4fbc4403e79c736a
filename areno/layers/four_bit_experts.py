"""Experts whose weights are stored in 4 bits, and PEFT's adapters on them. Neither forward unpacks them all at once.

Each projection's parameter holds the codes, and a buffer beside it the scales.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from peft.tuners.lora import ParamWrapper
from torch import Tensor, nn

from areno import compat
from areno.errors import InputError
from areno.layers.experts import PROJECTIONS, run_experts
from areno.ops.experts.four_bit import FourBit


class FourBitExperts(nn.Module):
    """Mixed into a family's own class. It runs that class's gate, so the probe holds the fused one to it."""

    is_transposed: bool

    def forward(self, hidden_states: Tensor, chosen: Tensor, weights: Tensor, wrappers: Sequence[Any] = ()) -> Tensor:
        return run_experts(self, wrappers, partial(compat.apply_gate, self), hidden_states, chosen, weights)

    def stand_in(self, name: str) -> nn.Parameter:
        """Has the shape that the weight has in 16 bits, and takes no memory."""
        codes = getattr(self, name)
        (experts, outputs), inputs = codes.shape[:2], 2 * codes.shape[2]
        shape = (experts, inputs, outputs) if self.is_transposed else (experts, outputs, inputs)
        return nn.Parameter(torch.full((), torch.nan, device=codes.device).expand(shape), requires_grad=False)


class FourBitWrapper(ParamWrapper):
    """Hands itself down to the experts, where PEFT's own would add B A to their weights."""

    def forward(self, x: Tensor, *args: Any, wrappers: Sequence[Any] = (), **kwargs: Any) -> Tensor:
        return self.base_layer(x, *args, wrappers=(*wrappers, self), **kwargs)

    def merge(self, *args: Any, **kwargs: Any) -> None:
        raise InputError("an adapter cannot be merged into 4-bit experts in memory. `areno export` merges it")


def store_in_four_bits(experts: Any, weights: Sequence[FourBit]) -> None:
    """Takes one weight for each of `PROJECTIONS`."""
    experts.__class__ = _four_bit_class(experts.__class__)
    for name, (codes, scales) in zip(PROJECTIONS, weights, strict=True):
        setattr(experts, name, nn.Parameter(codes, requires_grad=False))
        # As integers, which `model.to(dtype)` leaves alone.
        experts.register_buffer(f"{name}_scales", scales.view(torch.int16) if scales.itemsize == 2 else scales)


def four_bit_experts_in(model: nn.Module) -> list[FourBitExperts]:
    return [module for module in model.modules() if isinstance(module, FourBitExperts)]


def uncounted_weights(model: nn.Module) -> int:
    """`num_parameters` counts a byte of codes as one weight, and it is two."""
    return sum(getattr(experts, name).numel() for experts in four_bit_experts_in(model) for name in PROJECTIONS)


@cache
def _four_bit_class(family: type) -> type:
    return type(family.__name__, (FourBitExperts, family), {})  # a plugin knows it by its name


@contextmanager
def adapting_four_bit_experts(model: nn.Module) -> Iterator[None]:
    """Around the call with which PEFT adds adapters. It sizes them by the shapes of the parameters."""
    found = [(experts, name) for experts in four_bit_experts_in(model) for name in PROJECTIONS]
    codes = [getattr(experts, name) for experts, name in found]
    for experts, name in found:
        setattr(experts, name, experts.stand_in(name))
    try:
        yield
    finally:
        for (experts, name), weight in zip(found, codes, strict=True):
            setattr(experts, name, weight)
    for module in model.modules():
        if isinstance(module, ParamWrapper) and isinstance(module.get_base_layer(), FourBitExperts):
            module.__class__ = FourBitWrapper
