"""What an FP8 product needs first: rows scaled to fill the format's range, and a transposed weight."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from areno.ops.backend import ceil_div, power_of_two, rows_of
from areno.ops.frozen.fp8 import FP8, LARGEST


@triton.jit
def _quantize_rows(
    X: tl.tensor, FACTORS: tl.tensor, VALUES: tl.tensor, SCALES: tl.tensor, width: int, stride: int,
    LARGEST: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """A program reads its row once for the largest value and once more, from the cache, to round it."""
    row = tl.program_id(0).to(tl.int64)
    top = tl.full((COLUMNS,), 1e-30, tl.float32)
    for ROUND in tl.static_range(2):
        scale = tl.max(top) / LARGEST
        for start in range(0, width, COLUMNS):
            column = start + tl.arange(0, COLUMNS)
            x = tl.load(X + row * stride + column, column < width, 0.0).to(tl.float32)
            if FACTORS is not None:
                x *= tl.load(FACTORS + column, column < width, 0.0)
            if ROUND:
                tl.store(VALUES + row * width + column, (x * (1 / scale)).to(tl.float8e4nv), column < width)
            else:
                top = tl.maximum(top, tl.abs(x))
    tl.store(SCALES + row, scale)


@triton.jit
def _transpose(X: tl.tensor, Y: tl.tensor, rows: int, columns: int, TILE: tl.constexpr) -> None:
    row = tl.program_id(1).to(tl.int64) * TILE + tl.arange(0, TILE)[:, None]
    column = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)[None, :]
    inside = (row < rows) & (column < columns)
    tl.store(Y + column * rows + row, tl.load(X + row * columns + column, inside), inside)


def quantize_rows(x: Tensor, factors: Tensor | None) -> tuple[Tensor, Tensor]:
    x = rows_of(x)
    values, scales = x.new_empty(x.shape, dtype=FP8), x.new_empty(len(x), 1, dtype=torch.float32)
    columns = min(power_of_two(x.shape[1]), 4096 if x.shape[1] <= 8192 else 16384)
    warps = max(columns // 512, 1)
    _quantize_rows[(len(x),)](x, factors, values, scales, x.shape[1], x.stride(0), LARGEST, columns, num_warps=warps)
    return values, scales


def transposed(x: Tensor) -> Tensor:
    y = x.new_empty(x.shape[::-1])
    _transpose[ceil_div(x.shape[1], 128), ceil_div(len(x), 128)](x, y, *x.shape, 128, num_warps=8)
    return y
