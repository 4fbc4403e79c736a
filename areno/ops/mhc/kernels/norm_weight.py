"""A norm's weight w [width] folded into the projection fn [rows, width]. A program takes all rows of a few columns."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from areno.ops.backend import ceil_div
from areno.ops.device import store
from areno.ops.launch import Relaunched
from areno.ops.mhc.kernels.tiles import padded

COLUMNS = 64


@Relaunched
@triton.jit
def norm_weight_kernel(
    fn: tl.tensor,
    w: tl.tensor,
    grad: tl.tensor,
    out: tl.tensor,
    dw: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    k, c = tl.arange(0, PADDED)[:, None], tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    at, mask = k * WIDTH + c, (k < ROWS) & (c < WIDTH)
    factor = tl.load(fn + at, mask, 0.0).to(tl.float32)
    if grad is not None:
        upstream = tl.load(grad + at, mask, 0.0).to(tl.float32)
        store(dw + c, tl.sum(upstream * factor, axis=0, keep_dims=True), c < WIDTH)
        factor = upstream
    store(out + at, factor * tl.load(w + c, c < WIDTH, 0.0).to(tl.float32), mask)


def norm_weight(fn: Tensor, w: Tensor, grad: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
    """(fn · w, None), or given its gradient `grad`, the gradients of fn and w."""
    (rows, width), out, dw = fn.shape, torch.empty_like(fn), None if grad is None else torch.empty_like(w)
    norm_weight_kernel[(ceil_div(width, COLUMNS),)](fn, w, grad, out, dw, rows, width, padded(rows), COLUMNS)
    return out, dw
