"""The product vec X · fnᵀ and the square sum of vec X, from one read of X [tokens, n·C].

A program takes a tile of tokens and one part of their columns, so that few tokens still fill the card. It leaves a
row of partial sums a token: the products, then the square sum. `mixes.py` adds the parts up and normalises.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from areno.ops.backend import ceil_div
from areno.ops.device import dot, narrow
from areno.ops.launch import Relaunched
from areno.ops.mhc.kernels.tiles import Tiling, fold, padded, token_numbers

TILING = Tiling(tokens=128, columns=64, warps=4, stages=3, programs=396)
GENERAL_TILING = Tiling(tokens=32, columns=32, warps=4, stages=2, programs=1024)
"""For float32 products, and for eight streams."""


@triton.jit
def _wide_dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor) -> tl.tensor:
    """acc + a·b for float32 `b`. Beside a bfloat16 `a`, b is split in two terms, for tensor cores and 16 good bits."""
    if a.dtype == tl.bfloat16:
        high = narrow(b, tl.bfloat16)
        acc = dot(a, narrow(b - high.to(tl.float32), tl.bfloat16), dot(a, high, acc))
    else:
        acc = dot(a.to(tl.float32), b, acc)
    return acc


@Relaunched
@triton.jit(do_not_specialize=["tokens", "steps"])
def project_kernel(
    X: tl.tensor,
    fn: tl.tensor,
    partials: tl.tensor,
    tokens: int,
    steps: int,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    PADDED: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    t, part = token_numbers(tl.program_id(0), TOKENS)[:, None], tl.program_id(1)
    k, live = tl.arange(0, PADDED)[None, :], t < tokens
    products, squares = tl.zeros((TOKENS, PADDED), tl.float32), tl.zeros((TOKENS, COLUMNS // 8), tl.float32)
    for step in tl.range(steps, num_stages=STAGES):
        c = (step * tl.num_programs(1) + part) * COLUMNS + tl.arange(0, COLUMNS)
        x = tl.load(X + t * WIDTH + c[None, :], live & (c[None, :] < WIDTH), 0.0)
        weights = tl.load(fn + k * WIDTH + c[:, None], (k < ROWS) & (c[:, None] < WIDTH), 0.0)
        products = _wide_dot(x, weights.to(tl.float32), products)
        squares += fold(x.to(tl.float32) * x.to(tl.float32))
    sums = tl.where(k == ROWS, tl.sum(squares, axis=1, keep_dims=True), products)
    tl.store(partials + (part * tokens + t) * PADDED + k, sums, live)


def project(X: Tensor, fn: Tensor) -> Tensor:
    """Partial sums [parts, ..., padded rows]."""
    rows, width = fn.shape
    tiling = TILING if X.dtype == torch.bfloat16 and rows < 32 else GENERAL_TILING
    tokens, columns = X.numel() // width, ceil_div(width, tiling.columns)
    tiles = ceil_div(tokens, tiling.tokens)
    parts = max(1, min(tiling.programs // max(tiles, 1), columns // 8))
    partials = X.new_empty((parts, *X.shape[:-2], padded(rows)), dtype=torch.float32)
    project_kernel[(tiles, parts)](
        X, fn, partials, tokens, ceil_div(columns, parts), width, rows, padded(rows),
        tiling.tokens, tiling.columns, tiling.stages, num_warps=tiling.warps,
    )  # fmt: skip
    return partials
