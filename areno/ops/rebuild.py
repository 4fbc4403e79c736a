"""Activations that cost less to compute again than to keep.

An adapter's gradient needs its projection's input. That is often a norm's output, and the norm already keeps its own
input. So the norm marks its output with a way to rebuild it, and the projection saves that in its place.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from areno import compat


class Source(NamedTuple):
    """`rebuild(*tensors)` gives the activation. The tensors go to `save_for_backward`, which checkpointing can see."""

    rebuild: Callable[..., Tensor]
    tensors: tuple[Tensor | None, ...]


def rebuildable(y: Tensor, rebuild: Callable[..., Tensor], *tensors: Tensor | None) -> Tensor:
    """Marks `y` as equal to `rebuild(*tensors)`, bit for bit. A compiler makes such choices itself."""
    if not torch.compiler.is_compiling() and not y.is_inference():
        vars(y)["areno_source"] = Source(rebuild, tensors), compat.version_of(y)
    return y


def source_of(x: Tensor) -> Source | None:
    """How to rebuild `x`, if it was marked and has not been changed since."""
    if torch.compiler.is_compiling() or "areno_source" not in vars(x):
        return None
    source, version = vars(x)["areno_source"]
    return source if version == compat.version_of(x) else None
