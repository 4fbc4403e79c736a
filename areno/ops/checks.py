"""Argument checks. Each error gives the argument, what was expected and what came."""

from collections.abc import Sequence

import torch
from torch import Tensor

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INTEGERS = (torch.int32, torch.int64)


def check(
    name: str,
    x: Tensor | None,
    shape: Sequence[int | str] = ("...",),
    *,
    dtypes: Sequence[torch.dtype] = FLOATS,
    device: torch.device | None = None,
) -> None:
    """Raise unless `x` is None or fits. A string in `shape` names a free size; a leading "..." stands for many."""
    if x is None:
        return
    if not isinstance(x, Tensor):
        raise TypeError(f"{name}: expected a tensor, got {type(x).__name__}")
    if x.dtype not in dtypes:
        raise TypeError(f"{name}: expected dtype {' or '.join(map(str, dtypes))}, got {x.dtype}")
    if device is not None and x.device != device:
        raise ValueError(f"{name}: expected a tensor on {device}, got one on {x.device}")
    if x.shape != shape and not _fits(x.shape, shape):
        raise ValueError(f"{name}: expected shape [{', '.join(map(str, shape))}], got {list(x.shape)}")


def _fits(sizes: Sequence[int], shape: Sequence[int | str]) -> bool:
    if shape and isinstance(shape[0], str) and shape[0] == "...":
        shape = shape[1:]
        sizes = sizes[max(len(sizes) - len(shape), 0) :]
    if len(sizes) != len(shape):
        return False
    return all(isinstance(want, str) or want == size for want, size in zip(shape, sizes, strict=True))
