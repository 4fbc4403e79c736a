"""y = (stream + x / sqrt(mean(x²) + eps) · (weight + offset)) · scalar, with a frozen weight and scalar.

x is [rows, width], and a program holds whole rows. The backward keeps x alone.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from areno.ops.backend import ceil_div
from areno.ops.device import store
from areno.ops.launch import Relaunched
from areno.ops.norm.kernels import tile_for
from areno.ops.rebuild import restored, to_save


@Relaunched
@triton.jit(do_not_specialize=["rows"])
def _closing_norm(
    X: tl.tensor, W: tl.tensor, SCALAR: tl.tensor, STREAM: tl.tensor, Y: tl.tensor, DX: tl.tensor,
    rows: int, width: int, EPS: tl.constexpr, OFFSET: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Writes Y. Where DX is given, STREAM holds the gradient of y, and Y, if any, gets that of the stream."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    at, inside = row * width + column, (row < rows) & (column < width)
    x, stream = tl.load(X + at, inside, 0.0).to(tl.float32), tl.load(STREAM + at, inside, 0.0).to(tl.float32)
    factor = tl.load(W + column, column < width, 0.0).to(tl.float32) + OFFSET
    scalar = 1.0 if SCALAR is None else tl.load(SCALAR).to(tl.float32)
    scale = tl.where(row < rows, tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / width + EPS), 0.0)
    unit = x * scale
    if DX is None:
        store(Y + at, (stream + unit * factor) * scalar, inside)
    else:
        d_unit = stream * scalar * factor
        store(DX + at, scale * (d_unit - unit * (tl.sum(unit * d_unit, 1, keep_dims=True) / width)), inside)
        if Y is not None:
            store(Y + at, stream * scalar, inside)


def _launch(x: Tensor, *tensors: Tensor | None, eps: float, offset: float) -> None:
    rows, tile = x.shape[:-1].numel(), tile_for(x.shape[-1])
    _closing_norm[(ceil_div(rows, tile["ROWS"]),)](x, *tensors, rows, x.shape[-1], eps, offset, **tile)


class ClosingNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, stream: Tensor, weight: Tensor, scalar: Tensor | None, eps: float, offset: float
    ) -> Tensor:
        x, weight, y = x.contiguous(), weight.contiguous(), x.new_empty(x.shape, dtype=torch.result_type(x, stream))
        _launch(x, weight, scalar, stream.contiguous(), y, None, eps=eps, offset=offset)
        ctx.save_for_backward(weight, scalar, *to_save(ctx, x))
        ctx.eps, ctx.offset = eps, offset
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        weight, scalar, *saved = ctx.saved_tensors
        x, dy = restored(ctx, saved), dy.contiguous()
        dx, d_stream = torch.empty_like(x), None if scalar is None else torch.empty_like(dy)
        _launch(x, weight, scalar, dy, d_stream, dx, eps=ctx.eps, offset=ctx.offset)
        return dx, dy if d_stream is None else d_stream, None, None, None, None
