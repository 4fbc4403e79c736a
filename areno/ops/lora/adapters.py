"""The adapters of sibling projections as one adapter."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from areno.ops.backend import use_triton


class Adapter(NamedTuple):
    """Adds scale · (x aᵀ) bᵀ to a projection."""

    a: Tensor
    """[rank, in]"""
    b: Tensor
    """[out, rank]"""
    scale: float


def are_alike(adapters: Sequence[Adapter]) -> bool:
    """Whether they have one rank and one dtype."""
    return len({(adapter.a.dtype, len(adapter.a)) for adapter in adapters}) == 1


def stack_adapters(adapters: Sequence[Adapter], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """(a, b) in `dtype`: the a matrices one below the other, and the scaled b matrices along a diagonal."""
    a_parts, b_parts, scales = zip(*adapters, strict=True)
    if use_triton(a_parts[0]) and are_alike(adapters) and not torch.compiler.is_compiling():  # which fuses the rest
        from areno.ops.lora.stack_kernels import StackAdapters

        return StackAdapters.apply(dtype, scales, *a_parts, *b_parts)
    return torch.cat(a_parts).to(dtype), torch.block_diag(*(b * scale for _, b, scale in adapters)).to(dtype)
