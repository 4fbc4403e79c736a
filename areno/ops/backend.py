"""Which path an op takes: the Triton kernels or the PyTorch reference."""

import logging
import os
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from areno.ops.card import Card, compiler_fault

log = logging.getLogger(__name__)

_HAS_TRITON = find_spec("triton") is not None

MULTIPROCESSORS = 132
"""Those of an H100. A smaller GPU runs the same programs in more waves."""


def use_triton(x: Tensor) -> bool:
    """Whether an op on `x` runs its kernels, by `ARENO_BACKEND` and by where `x` lives.

    float64 always takes the reference, because the kernels compute in float32.
    """
    backend = os.environ.get("ARENO_BACKEND", "auto")
    if backend not in ("auto", "triton", "torch"):
        raise ValueError(f"ARENO_BACKEND: expected auto, triton or torch, got {backend!r}")
    if backend == "torch" or x.dtype == torch.float64:
        return False
    if x.is_cuda and _HAS_TRITON:
        if x.device.index != torch.cuda.current_device():
            raise RuntimeError(f"kernels run on the current device: call torch.cuda.set_device({x.device.index}) first")
        return backend == "triton" or torch.compiler.is_compiling() or _can_launch(x.device)
    if backend == "auto":
        return False
    if not _HAS_TRITON:
        raise RuntimeError("ARENO_BACKEND=triton, but triton is not installed")
    if os.environ.get("TRITON_INTERPRET") != "1":
        raise RuntimeError(f"ARENO_BACKEND=triton needs a GPU or TRITON_INTERPRET=1, got a tensor on {x.device}")
    return True


def use_triton_products(x: Tensor) -> bool:
    """The same for an op whose kernels multiply matrices, which ask more of the card."""
    return use_triton(x) and (not x.is_cuda or Card.of(x.device).runs_products)


def obstacle(device: torch.device) -> str | None:
    """What keeps all of Triton's kernels off this GPU, if anything does."""
    if not _HAS_TRITON:
        return "Triton is not installed"
    if not Card.of(device).runs_triton:
        return "Triton needs a GPU of compute capability 7.0 or later"
    return compiler_fault()


@cache
def _can_launch(device: torch.device) -> bool:
    if reason := obstacle(device):
        log.warning("areno runs without its kernels, and so more slowly: %s", reason)
    return reason is None


def widen(x: Tensor) -> Tensor:
    """`x` in the dtype that arithmetic is done in: float32, or float64 for float64."""
    return x if x.dtype == torch.float64 else x.float()


def rows_of(x: Tensor) -> Tensor:
    """`x` as a matrix whose rows are dense, which is all that a kernel asks of a view. Copies only where it must."""
    x = x.reshape(x.shape[:-1].numel(), x.shape[-1])
    return x if x.stride(1) == 1 else x.contiguous()


def as_rows(x: Tensor) -> Tensor:
    """[b, l, ...] with evenly spaced tokens, each dense, so that `x.stride(1)` describes it. Slices need no copy."""
    if x.is_contiguous() and x.shape[1] > 1:
        return x
    step = 1
    for size, stride in zip(x.shape[:1:-1], x.stride()[:1:-1], strict=True):
        if size > 1 and stride != step:
            return x.contiguous().flatten().view(x.shape)
        step *= size
    if x.shape[0] > 1 and x.stride(0) != x.shape[1] * x.stride(1):
        return x.contiguous().flatten().view(x.shape)
    return x


def dense(x: Tensor | None) -> Any:
    """An optional argument, contiguous."""
    return None if x is None else x.contiguous()


def compute_dtype(weight: Tensor) -> torch.dtype:
    """The dtype that a product with `weight` runs in: autocast's where that is on."""
    if torch.is_autocast_enabled(weight.device.type) and weight.dtype != torch.float64:
        return torch.get_autocast_dtype(weight.device.type)
    return weight.dtype


def ceil_div(size: int, block: int) -> int:
    """`triton.cdiv` without its microseconds of overhead, which add up over a step."""
    return -(-size // block)


def power_of_two(size: int) -> int:
    """The least power of two that holds `size`."""
    return 1 << (max(int(size), 1) - 1).bit_length()


def has_large_shared_memory(x: Tensor) -> bool:
    """Whether a block gets the 227 KB of an H100 or B200. Every kernel also has tiles for a consumer card's 99 KB."""
    if x.is_meta and torch.cuda.is_initialized():  # a rehearsal must ask for the binaries that the real pass launches
        return Card.of(torch.device("cuda")).has_large_shared_memory
    return x.is_cuda and Card.of(x.device).has_large_shared_memory
