"""The gradient of every expert's matrix, out[e] = Σ left[row]ᵀ right[row] over the rows of e, and the copy between
the layouts in which PEFT and the kernels hold an adapter.

A program takes one tile of one expert's result and walks down that expert's rows, so the sum has a fixed order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from areno.ops.backend import ceil_div
from areno.ops.device import below, dot, store
from areno.ops.experts.kernels.rows import Rows
from areno.ops.experts.kernels.tiling import Tile, fitted
from areno.ops.launch import Relaunched


@Relaunched
@triton.jit
def _outer(
    LEFT: tl.tensor, RIGHT: tl.tensor, ORDER: tl.tensor, SPANS: tl.tensor, OUT: tl.tensor,
    M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, M_STRIDE: tl.constexpr, N_STRIDE: tl.constexpr,
    TILE_M: tl.constexpr, TILE_N: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Where K is given, LEFT has a line for each token."""
    expert = tl.program_id(2)
    m, n = tl.program_id(0) * TILE_M + tl.arange(0, TILE_M), tl.program_id(1) * TILE_N + tl.arange(0, TILE_N)
    in_m, in_n = below(m, M, TILE_M), below(n, N, TILE_N)
    start, end = tl.load(SPANS + 2 * expert), tl.load(SPANS + 2 * expert + 1)
    total = tl.zeros((TILE_M, TILE_N), tl.float32)
    stop = tl.maximum(end, start + 1)
    tl.assume(start < stop)  # ptxas serialises the products of a loop that may not run
    for first in range(start, stop, ROWS):
        row = first + tl.arange(0, ROWS)
        live = row < end
        source = row if K is None else tl.load(ORDER + row, live, 0) // K
        left = tl.load(LEFT + source[:, None].to(tl.int64) * M + m[None, :], live[:, None] & in_m[None, :], 0.0)
        right = tl.load(RIGHT + row[:, None].to(tl.int64) * N + n[None, :], live[:, None] & in_n[None, :], 0.0)
        total = dot(tl.trans(left), right, total)
    OUT += expert.to(tl.int64) * (M * N)
    store(OUT + (m[:, None] * M_STRIDE + n[None, :] * N_STRIDE), total, in_m[:, None] & in_n[None, :])


def outer(left: Tensor, right: Tensor, rows: Rows, tile: Tile, out: Tensor, from_tokens: bool) -> None:
    """Fills `out` [experts, left's width, right's width], which is contiguous or the transpose of that."""
    experts, m, n = out.shape
    tile_m, tile_n = fitted(tile.columns, m), fitted(tile.columns, n)
    _outer[ceil_div(m, tile_m), ceil_div(n, tile_n), experts](
        left, right, rows.order, rows.spans, out, m, n, rows.k if from_tokens else None, *out.stride()[1:],
        tile_m, tile_n, tile.depth, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip


@Relaunched
@triton.jit
def _transpose(
    X: tl.tensor, OUT: tl.tensor, scale: float, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr
) -> None:
    ACROSS: tl.constexpr = (WIDTH + TILE - 1) // TILE
    line = (tl.program_id(0) // ACROSS * TILE + tl.arange(0, TILE)[:, None]).to(tl.int64)
    column = (tl.program_id(0) % ACROSS * TILE + tl.arange(0, TILE)[None, :]).to(tl.int64)
    inside = (line < HEIGHT) & (column < WIDTH)
    store(OUT + column * HEIGHT + line, tl.load(X + line * WIDTH + column, inside).to(tl.float32) * scale, inside)


def transposed(x: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
    """scale · xᵀ, contiguous. PyTorch would take three passes, and read or write one value at a time."""
    out = x.new_empty(x.shape[::-1], dtype=dtype)
    _transpose[(ceil_div(x.shape[0], 64) * ceil_div(x.shape[1], 64),)](x.contiguous(), out, float(scale), *x.shape, 64)
    return out
