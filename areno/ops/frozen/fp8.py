"""Products in FP8 (e4m3), with one scale for each row of the weight and of the other operand."""

from typing import NamedTuple

import torch
from torch import Tensor

from areno import compat
from areno.ops.backend import use_triton
from areno.ops.frozen import fp8_reference
from areno.ops.frozen.dense import stacked


class Fp8(NamedTuple):
    parts: tuple[Tensor, ...]
    scales: tuple[Tensor, ...]
    """float32 [out, 1] for each part: W = part · scale."""

    def forward(self, x: Tensor, left: Tensor | None = None, right: Tensor | None = None) -> Tensor:
        y = _product(*quantize_rows(x), stacked(self.parts), stacked(self.scales), x.dtype)
        return y if left is None or right is None else y.addmm_(left, right)

    def backward(self, dy: Tensor, left: Tensor | None = None, right: Tensor | None = None) -> Tensor:
        # The weight's scales now lie along the summed dimension, so dy takes them on before it is rounded.
        weight = _transposed(stacked(self.parts))
        ones = dy.new_ones(len(weight), 1, dtype=torch.float32)
        dx = _product(*quantize_rows(dy, stacked(self.scales)), weight, ones, dy.dtype)
        return dx if left is None or right is None else dx.addmm_(left, right)


def quantize_rows(x: Tensor, factors: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """(values, scales [rows, 1]) whose product is x, or x times `factors` [columns, 1] column by column."""
    if x.is_cuda and use_triton(x):
        from areno.ops.frozen import fp8_kernels

        return fp8_kernels.quantize_rows(x, factors)
    return fp8_reference.quantize_rows(x, factors)


def _transposed(weight: Tensor) -> Tensor:
    """FP8 tensor cores sum along dense rows only. A transposed copy held for good would undo the saving in memory."""
    if weight.is_cuda and use_triton(weight):
        from areno.ops.frozen import fp8_kernels

        return fp8_kernels.transposed(weight)
    return weight.T.contiguous()


def _product(a: Tensor, a_scales: Tensor, b: Tensor, b_scales: Tensor, dtype: torch.dtype) -> Tensor:
    """a bᵀ. Off the GPU the same rounded operands are multiplied in float32, for the effect without the speed."""
    if a.is_cuda:
        return compat.scaled_mm(a, b, a_scales, b_scales).to(dtype)
    return ((a.float() * a_scales) @ (b.float() * b_scales).T).to(dtype)
