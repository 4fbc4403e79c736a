"""y = f(x), or y = f(gate) · up where a row of x is [gate, up].

x is [rows, width] or [rows, 2 width]. A program takes one tile of y. The backward recomputes f from the input.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from areno.ops.activation.formulas import gated_and_slopes, value_and_slope
from areno.ops.activation.reference import Gate
from areno.ops.backend import ceil_div, power_of_two, rows_of
from areno.ops.device import store
from areno.ops.launch import Relaunched

TILE, WARPS = 2048, 4


@triton.jit
def _tile(rows: int, width: int, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[tl.tensor, ...]:
    across = tl.cdiv(width, COLUMNS)
    row = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return row, column, (row < rows) & (column < width)


@Relaunched
@triton.jit(do_not_specialize=["rows"])
def _activate(
    X: tl.tensor, DY: tl.tensor, OUT: tl.tensor, rows: int, width: int, x_stride: int, dy_stride: int,
    NAME: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """OUT is y, or dx where DY is given."""
    row, column, inside = _tile(rows, width, ROWS, COLUMNS)
    x = tl.load(X + row * x_stride + column, inside).to(tl.float32)
    out, slope = value_and_slope(x, NAME)
    if DY is not None:
        if NAME == "sigmoid":  # X holds the saved output
            slope = x * (1 - x)
        out = slope * tl.load(DY + row * dy_stride + column, inside).to(tl.float32)
    store(OUT + row * width + column, out, inside)


@Relaunched
@triton.jit(do_not_specialize=["rows"])
def _activate_and_mul(
    X: tl.tensor, DY: tl.tensor, OUT: tl.tensor, rows: int, width: int, x_stride: int, dy_stride: int,
    NAME: tl.constexpr, LIMIT: tl.constexpr, SHIFT: tl.constexpr, INTERLEAVED: tl.constexpr,
    REBUILDS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """OUT is y, or dx where DY is given. A backward that REBUILDS leaves y in DY."""
    row, column, inside = _tile(rows, width, ROWS, COLUMNS)
    if INTERLEAVED:
        gate_column, up_column = 2 * column, 2 * column + 1
    else:
        gate_column, up_column = column, column + width
    gate = tl.load(X + row * x_stride + gate_column, inside).to(tl.float32)
    up = tl.load(X + row * x_stride + up_column, inside).to(tl.float32)
    y, by_gate, by_up = gated_and_slopes(gate, up, NAME, LIMIT, SHIFT)
    if DY is None:
        store(OUT + row * width + column, y, inside)
    else:
        dy = tl.load(DY + row * dy_stride + column, inside).to(tl.float32)
        store(OUT + row * (2 * width) + gate_column, dy * by_gate, inside)
        store(OUT + row * (2 * width) + up_column, dy * by_up, inside)
        if REBUILDS:
            tl.debug_barrier()  # in a small tile, several threads read one element
            store(DY + row * dy_stride + column, y, inside)


def launch(x: Tensor, dy: Tensor | None, form: str | Gate, rebuilds: bool = False) -> Tensor:
    """y from x, or dx from x and dy. dy may be of any precision. With `rebuilds`, a gate overwrites it with y."""
    width = x.shape[-1] // 2 if isinstance(form, Gate) else x.shape[-1]
    out = x.new_empty(*x.shape[:-1], width if dy is None else x.shape[-1])
    if out.numel() == 0:
        return out
    x, dy = rows_of(x), None if dy is None else rows_of(dy)
    columns = min(power_of_two(width), 1024)
    tile = (TILE // columns, columns)
    grid = (ceil_div(len(x), tile[0]) * ceil_div(width, columns),)
    arguments = (x, dy, out, len(x), width, x.stride(0), 0 if dy is None else dy.stride(0))
    if isinstance(form, Gate):
        _activate_and_mul[grid](*arguments, *form, rebuilds, *tile, num_warps=WARPS)
    else:
        _activate[grid](*arguments, form, *tile, num_warps=WARPS)
    return out


class Activation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, form: str | Gate) -> Tensor:
        y = launch(x, None, form)
        ctx.form = form
        ctx.save_for_backward(y if form == "sigmoid" else x)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        return launch(ctx.saved_tensors[0], dy, ctx.form), None
