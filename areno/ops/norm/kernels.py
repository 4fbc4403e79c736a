"""y = s / sqrt(mean(s²) + eps) · (weight + offset), where s = x + residual.

x is [rows, width], and a program holds whole rows. The backward keeps s alone and finds its RMS again. For the
weight's gradient a fixed number of programs share the rows, and their sums are added in a fixed order.
"""

from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from areno.ops.backend import ceil_div, power_of_two, rows_of
from areno.ops.device import narrow, store
from areno.ops.launch import Relaunched
from areno.ops.rebuild import rebuildable

TILE, PER_WARP, PARTIAL_SUMS = 2048, 512, 528


@Relaunched
@triton.jit(do_not_specialize=["rows"])
def _rms_norm_forward(
    X: tl.tensor, RESIDUAL: tl.tensor, W: tl.tensor, Y: tl.tensor, S: tl.tensor,
    rows: int, width: int, x_stride: int, residual_stride: int, EPS: tl.constexpr, OFFSET: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < width)
    factor = tl.load(W + column, column < width, 0.0).to(tl.float32) + OFFSET
    s = tl.load(X + row * x_stride + column, inside, 0.0).to(tl.float32)
    if RESIDUAL is not None:
        s += tl.load(RESIDUAL + row * residual_stride + column, inside, 0.0).to(tl.float32)
        rounded = narrow(s, S.dtype.element_ty)  # the backward, and the next layer, see this very value
        tl.store(S + row * width + column, rounded, inside)
        s = rounded.to(tl.float32)
    store(Y + row * width + column, s * tl.rsqrt(tl.sum(s * s, 1, keep_dims=True) / width + EPS) * factor, inside)


@Relaunched
@triton.jit(do_not_specialize=["rows"])
def _rms_norm_backward(
    S: tl.tensor, W: tl.tensor, DY: tl.tensor, DS: tl.tensor, DX: tl.tensor, DW: tl.tensor,
    rows: int, width: int, s_stride: int, dy_stride: int, ds_stride: int, EPS: tl.constexpr, OFFSET: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    column = tl.arange(0, COLUMNS)[None, :]
    factor = tl.load(W + column, column < width, 0.0).to(tl.float32) + OFFSET
    dw = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        row = (first + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        inside = (row < rows) & (column < width)
        s = tl.load(S + row * s_stride + column, inside, 0.0).to(tl.float32)
        dy = tl.load(DY + row * dy_stride + column, inside, 0.0).to(tl.float32)
        if DS is not None:
            ds = tl.load(DS + row * ds_stride + column, inside, 0.0)
        scale = tl.where(row < rows, tl.rsqrt(tl.sum(s * s, 1, keep_dims=True) / width + EPS), 0.0)
        unit, dunit = s * scale, dy * factor
        dx = scale * (dunit - unit * (tl.sum(unit * dunit, 1, keep_dims=True) / width))
        if DS is not None:
            dx += ds.to(tl.float32)
        store(DX + row * width + column, dx, inside)
        dw += dy * unit
    if DW is not None:
        tl.store(DW + tl.program_id(0) * width + column, tl.sum(dw, 0, keep_dims=True), column < width)


def tile_for(width: int) -> dict[str, int]:
    columns = power_of_two(width)
    rows = max(TILE // columns, 1)
    return {"ROWS": rows, "COLUMNS": columns, "num_warps": min(rows * columns // PER_WARP, 16)}


def _forward(
    x: Tensor, weight: Tensor, eps: float, offset: float, residual: Tensor | None = None, s: Tensor | None = None
) -> Tensor:
    y = (x if s is None else s).new_empty(x.shape)
    x, residual = rows_of(x), None if residual is None else rows_of(residual)
    tile = tile_for(x.shape[1])
    _rms_norm_forward[(ceil_div(len(x), tile["ROWS"]),)](
        x, residual, weight, y, s, *x.shape, x.stride(0), 0 if residual is None else residual.stride(0),
        eps, offset, **tile,
    )  # fmt: skip
    return y


class RMSNorm(torch.autograd.Function):
    """Gives (y, s). Without a residual s is x again, so that a gradient which bypasses the norm is added in here."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, offset: float
    ) -> tuple[Tensor, Tensor]:
        s = x.view_as(x) if residual is None else x.new_empty(x.shape, dtype=torch.result_type(x, residual))
        weight = weight.contiguous()
        y = _forward(x, weight, eps, offset) if residual is None else _forward(x, weight, eps, offset, residual, s)
        ctx.save_for_backward(s, weight)
        ctx.set_materialize_grads(False)
        ctx.eps, ctx.offset, ctx.added = eps, offset, residual is not None
        return rebuildable(y, partial(_forward, eps=eps, offset=offset), s, weight), s

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor | None, ds: Tensor | None) -> tuple[Tensor | None, ...]:
        if dy is None:
            return ds, ds if ctx.added else None, None, None, None
        s, weight = ctx.saved_tensors
        dx = s.new_empty(s.shape)
        s, dy, ds = rows_of(s), rows_of(dy), None if ds is None else rows_of(ds)
        tile = tile_for(s.shape[1])
        programs, dw = ceil_div(len(s), tile["ROWS"]), None
        if ctx.needs_input_grad[2]:
            programs = min(programs, PARTIAL_SUMS)
            dw = s.new_empty(programs, s.shape[1], dtype=torch.float32)
        _rms_norm_backward[(programs,)](
            s, weight, dy, ds, dx, dw, *s.shape,
            s.stride(0), dy.stride(0), 0 if ds is None else ds.stride(0), ctx.eps, ctx.offset, **tile,
        )  # fmt: skip
        return dx, dx if ctx.added else None, None if dw is None else dw.sum(0).to(weight.dtype), None, None
