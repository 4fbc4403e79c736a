"""Which path an op takes: the Triton kernels or the PyTorch reference."""

import os
from importlib.util import find_spec

import torch
from torch import Tensor

_HAS_TRITON = find_spec("triton") is not None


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
        return True
    if backend == "auto":
        return False
    if not _HAS_TRITON:
        raise RuntimeError("ARENO_BACKEND=triton, but triton is not installed")
    if os.environ.get("TRITON_INTERPRET") != "1":
        raise RuntimeError(f"ARENO_BACKEND=triton needs a GPU or TRITON_INTERPRET=1, got a tensor on {x.device}")
    return True


def widen(x: Tensor) -> Tensor:
    """`x` in the dtype that arithmetic is done in: float32, or float64 for float64."""
    return x if x.dtype == torch.float64 else x.float()
