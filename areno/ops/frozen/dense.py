"""Weights that are used as they are stored."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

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
    first = parts[0]
    if len(parts) == 1:
        return first
    if not torch.compiler.is_compiling() and not (first.requires_grad and torch.is_grad_enabled()):
        rows = sum(len(part) for part in parts)
        room = first.untyped_storage().nbytes() // first.element_size() - first.storage_offset()
        if rows * first.shape[1] <= room and all(_follows(a, b) for a, b in pairwise(parts)):
            return first.as_strided((rows, first.shape[1]), first.stride())
    return torch.cat(tuple(parts))


def lay_side_by_side(parts: Sequence[Tensor]) -> None:
    """Moves the matrices into one buffer. Each stays the same parameter, with the same values."""
    buffer = torch.cat([part.data for part in parts])
    for part, view in zip(parts, buffer.split([len(part) for part in parts]), strict=True):
        part.data = view


def _follows(a: Tensor, b: Tensor) -> bool:
    return a.data_ptr() + a.nbytes == b.data_ptr() and a.is_contiguous() and b.is_contiguous() and not b.requires_grad
