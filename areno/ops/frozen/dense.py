"""Weights that are used as they are stored.

The products are cuBLAS's on purpose. A Triton product can take the adapter as extra columns, and apply the MLP's gate
as it stores, but a whole step gains too little from that to pay for the kernel.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Dense(NamedTuple):
    parts: tuple[Tensor, ...]

    def forward(self, x: Tensor, left: Tensor | None = None, right: Tensor | None = None) -> Tensor:
        return sum_of_products(x, stacked(self.parts).to(x.dtype).T, left, right)

    def backward(self, dy: Tensor, left: Tensor | None = None, right: Tensor | None = None) -> Tensor:
        return sum_of_products(dy, stacked(self.parts).to(dy.dtype), left, right)


def sum_of_products(x: Tensor, matrix: Tensor, left: Tensor | None, right: Tensor | None) -> Tensor:
    """The small product goes first: the large one then reads it back at no cost, and the sum is rounded once."""
    return x @ matrix if left is None or right is None else (left @ right).addmm_(x, matrix)


def stacked(parts: Sequence[Tensor]) -> Tensor:
    """The matrices one below the other. That is a view where `lay_side_by_side` has been at work, else a copy."""
    if len(parts) == 1:
        return parts[0]
    if torch.compiler.is_compiling() or not _lie_side_by_side(parts):
        return _joined(parts)
    return _TrainedView.apply(*parts) if any(part.requires_grad for part in parts) else _view(parts)


def lay_side_by_side(parts: Sequence[Tensor]) -> None:
    """Moves the matrices into one buffer. Each stays the same parameter, with the same values."""
    buffer = _joined([part.data for part in parts])
    for part, view in zip(parts, buffer.split([len(part) for part in parts]), strict=True):
        part.data = view


def _joined(parts: Sequence[Tensor]) -> Tensor:
    with torch.autocast("cpu", enabled=False):  # on a CPU it looks for a common dtype, and knows no FP8
        return torch.cat(tuple(parts))


def _lie_side_by_side(parts: Sequence[Tensor]) -> bool:
    first = parts[0]
    room = first.untyped_storage().nbytes() - first.storage_offset() * first.element_size()
    touch = all(a.data_ptr() + a.nbytes == b.data_ptr() for a, b in pairwise(parts))
    return touch and all(part.is_contiguous() for part in parts) and sum(part.nbytes for part in parts) <= room


def _view(parts: Sequence[Tensor]) -> Tensor:
    return parts[0].as_strided((sum(part.shape[0] for part in parts), parts[0].shape[1]), parts[0].stride())


class _TrainedView(torch.autograd.Function):
    """Autograd would take the view for one of the first part alone."""

    @staticmethod
    def forward(ctx: Any, *parts: Tensor) -> Tensor:
        ctx.heights = [part.shape[0] for part in parts]
        return _view(parts).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        return gradient.split_with_sizes(ctx.heights)
