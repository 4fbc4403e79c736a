"""Activations that cost less to compute again than to keep.

An adapter's gradient needs its projection's input. That is often a norm's output, and the norm already keeps its own
input. So the norm marks its output with a way to rebuild it, and the projection saves the norm's tensors in its place.
They go through `save_for_backward` as usual, so checkpointing frees them as usual.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from areno import compat


class _Source(NamedTuple):
    rebuild: Callable[..., Tensor]
    tensors: tuple[Tensor | None, ...]
    version: int


def rebuildable(y: Tensor, rebuild: Callable[..., Tensor], *tensors: Tensor | None) -> Tensor:
    """Marks `y` as equal to `rebuild(*tensors)`, bit for bit, and gives it back."""
    if (marks := _marks(y)) is not None:
        marks["areno_source"] = _Source(rebuild, tensors, compat.version_of(y))
    return y


def to_save(ctx: Any, x: Tensor) -> Sequence[Any]:
    """What an autograd function saves in order to get `x` from `restored`."""
    source = (_marks(x) or {}).get("areno_source")
    if source is None or source.version != compat.version_of(x):  # or it has been changed in place
        ctx.rebuild = None
        return (x,)
    ctx.rebuild, ctx.rebuilt_shape = source.rebuild, x.shape
    return source.tensors


def restored(ctx: Any, saved: Sequence[Tensor]) -> Tensor:
    return saved[0] if ctx.rebuild is None else ctx.rebuild(*saved).view(ctx.rebuilt_shape)


def _marks(x: Tensor) -> dict[str, Any] | None:
    """The attributes that `x` shares with its reshapes. A compiler chooses for itself what to keep."""
    if torch.compiler.is_compiling() or x.is_inference():
        return None
    base = compat.base_of(x)
    return vars(base) if x.numel() == base.numel() and x.is_contiguous() and base.is_contiguous() else None
