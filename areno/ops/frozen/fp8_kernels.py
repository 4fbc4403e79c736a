"""What an FP8 product needs first: rows scaled to fill the format's range, and a transposed weight."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from areno.ops.backend import ceil_div, rows_of
from areno.ops.frozen.fp8_reference import FP8, LARGEST
from areno.ops.launch import Relaunched


@Relaunched
@triton.jit(do_not_specialize=["rows"])
def _quantize_rows(
    X: tl.tensor, FACTORS: tl.tensor, VALUES: tl.tensor, SCALES: tl.tensor, rows: int, width: int, stride: int,
    LARGEST: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """A program reads its rows once for their largest values and once more, from the cache, to round them."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    top = tl.full((ROWS, COLUMNS), 1e-30, tl.float32)
    for ROUND in tl.static_range(2):
        scale = tl.max(top, 1, keep_dims=True) / LARGEST
        for start in range(0, width, COLUMNS):
            column = start + tl.arange(0, COLUMNS)[None, :]
            inside = (row < rows) & (column < width)
            x = tl.load(X + row * stride + column, inside, 0.0).to(tl.float32)
            if FACTORS is not None:
                x *= tl.load(FACTORS + column, column < width, 0.0)
            if ROUND:
                tl.store(VALUES + row * width + column, (x * (1 / scale)).to(tl.float8e4nv), inside)
            else:
                top = tl.maximum(top, tl.abs(x))
    tl.store(SCALES + row, scale, row < rows)


@Relaunched
@triton.jit
def _transpose(X: tl.tensor, Y: tl.tensor, rows: int, columns: int, TILE: tl.constexpr) -> None:
    row = tl.program_id(1).to(tl.int64) * TILE + tl.arange(0, TILE)[:, None]
    column = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)[None, :]
    inside = (row < rows) & (column < columns)
    tl.store(Y + column * rows + row, tl.load(X + row * columns + column, inside), inside)


def quantize_rows(x: Tensor, factors: Tensor | None) -> tuple[Tensor, Tensor]:
    x = rows_of(x)
    values, scales = x.new_empty(x.shape, dtype=FP8), x.new_empty(len(x), 1, dtype=torch.float32)
    # A very wide row gets many threads, or shares each read of the factors with another.
    wide_tile = (1, 8192, 16) if factors is None else (2, 4096, 16)
    rows, columns, warps = wide_tile if x.shape[1] > 16384 else (1, 4096, 4)
    _quantize_rows[(ceil_div(len(x), rows),)](
        x, factors, values, scales, *x.shape, x.stride(0), LARGEST, rows, columns, num_warps=warps
    )
    return values, scales


def transposed(x: Tensor) -> Tensor:
    y = x.new_empty(x.shape[::-1])
    _transpose[ceil_div(x.shape[1], 128), ceil_div(len(x), 128)](x, y, *x.shape, 128, num_warps=8)
    return y
