"""Tokens to their experts and back. The two moves are each other's transpose, so neither needs atomic adds."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Dispatch:
    """T tokens that chose k of E experts each, as T · k rows sorted by expert."""

    experts: Tensor
    """[T · k]: each row's expert."""
    order: Tensor
    """[T · k]: each row's place in the flattened choices."""
    tokens: Tensor
    """[T · k]: each row's token."""
    rows: Tensor
    """[T, k]: each token's rows."""
    ends: Tensor
    """[E], int32: where each expert's rows end."""

    @classmethod
    def of(cls, chosen: Tensor, expert_count: int) -> "Dispatch":
        """From the choices [T, k], without waiting for the device."""
        experts, order = chosen.flatten().sort(stable=True)
        rows = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
        ends = torch.searchsorted(experts, torch.arange(expert_count, device=order.device), right=True, out_int32=True)
        return cls(experts, order, order // chosen.shape[1], rows.view_as(chosen), ends)

    def scatter(self, x: Tensor) -> Tensor:
        """[T, width] to [T · k, width]: a copy of each token for each of its experts."""
        return _Move.apply(x, self.tokens, self.rows)

    def gather(self, y: Tensor) -> Tensor:
        """[T · k, width] to [T, width]: the sum of each token's rows."""
        return _Move.apply(y, self.rows, self.tokens)


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, index: Tensor, transposed: Tensor) -> Tensor:
        ctx.save_for_backward(transposed)
        return _take(x, index)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _take(gradient, *ctx.saved_tensors), None, None


def _take(x: Tensor, index: Tensor) -> Tensor:
    return x.index_select(0, index) if index.ndim == 1 else F.embedding_bag(index, x, mode="sum")
