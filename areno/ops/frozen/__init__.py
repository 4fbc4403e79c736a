"""Frozen weights in each form they are stored in. Siblings that read one input, such as q, k and v, count as one."""

from typing import Protocol

from torch import Tensor


class FrozenWeight(Protocol):
    """W [out, in]. Each product can add a low-rank one, `left @ right`, to its result."""

    def forward(self, x: Tensor, left: Tensor | None = None, right: Tensor | None = None) -> Tensor:
        """x Wᵀ"""

    def backward(self, dy: Tensor, left: Tensor | None = None, right: Tensor | None = None) -> Tensor:
        """dy W"""
