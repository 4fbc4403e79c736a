"""The gradient of the streams, written once, and that of the projection's weights:

    dXᵢ = Σⱼ comb[i, j] Gⱼ  +  preᵢ du  +  dp · fnᵢ − shrink Xᵢ          dfn = dpᵀ · vec X

The three terms come from the write-back, the sublayer's input and the projection, and each may be absent. `dp` is the
gradient of the product vec X · fnᵀ; `shrink` is the part of its norm.

A program owns a slab of columns in all n streams and walks over a share of the tokens. Its slabs of fn and dfn stay on
chip, and the shares of dfn are added afterwards, in a fixed order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from areno.ops.backend import ceil_div
from areno.ops.device import dot, narrow, zeros
from areno.ops.launch import Relaunched
from areno.ops.mhc.kernels.tiles import (
    Tiling,
    coefficients,
    load_streams,
    padded,
    store_streams,
    token_numbers,
    weigh,
)

TILING = Tiling(tokens=16, columns=64, warps=4, stages=3, programs=264)
GENERAL_TILING = Tiling(tokens=16, columns=16, warps=4, programs=512)
"""For float32 products, and for eight streams."""


@triton.jit
def _add_products(sums: tl.tuple, dp: tl.tensor, x: tl.tuple) -> tl.tuple:
    added: tl.tuple = ()
    for i in tl.static_range(len(x)):
        added += (dot(dp, x[i].to(dp.dtype), sums[i]),)
    return added


@Relaunched
@triton.jit(do_not_specialize=["tokens"])
def gradient_kernel(
    G: tl.tensor,
    comb: tl.tensor,
    du: tl.tensor,
    pre: tl.tensor,
    X: tl.tensor,
    fn: tl.tensor,
    dp: tl.tensor,
    shrink: tl.tensor,
    dX: tl.tensor,
    dfn: tl.tensor,
    tokens: int,
    N: tl.constexpr,
    C: tl.constexpr,
    ROWS: tl.constexpr,
    PADDED: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    c, k, share = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, PADDED), tl.program_id(1)
    if fn is not None:
        stored = load_streams(fn, k, c, (k < ROWS)[:, None] & (c < C)[None, :], N, C)
        slabs = [narrow(slab.to(tl.float32), dp.dtype.element_ty) for slab in stored]
    sums = zeros(N, PADDED, COLUMNS)
    for tile in tl.range(share, tl.cdiv(tokens, TOKENS), tl.num_programs(1), num_stages=STAGES):
        t = token_numbers(tile, TOKENS)
        live = t < tokens
        mask = live[:, None] & (c < C)[None, :]
        if G is not None:
            g = load_streams(G, t, c, mask, N, C)
        if comb is not None:
            combs = coefficients(comb, t, live, N * N)
        if du is not None:
            du_tile, pres = load_streams(du, t, c, mask, 1, C)[0].to(tl.float32), coefficients(pre, t, live, N)
        if fn is not None:
            x, shrinks = load_streams(X, t, c, mask, N, C), tl.load(shrink + t, live, 0.0)[:, None]
            dp_tile = tl.load(dp + t[:, None] * PADDED + k[None, :], live[:, None], 0.0)
        dxs: tl.tuple = ()
        for i in tl.static_range(N):
            dx = tl.zeros((TOKENS, COLUMNS), tl.float32)
            if G is not None:
                dx = g[i].to(tl.float32) if comb is None else weigh(g, combs[i * N : (i + 1) * N])
            if du is not None:
                dx += pres[i] * du_tile
            if fn is not None:
                dx = dot(dp_tile, slabs[i], dx - shrinks * x[i].to(tl.float32))
            dxs += (dx,)
        store_streams(dX, dxs, t, c, mask, C)
        if dfn is not None:
            # dp is loaded again, transposed: Triton does not prefetch a tile that feeds products in two layouts.
            sums = _add_products(sums, tl.load(dp + t[None, :] * PADDED + k[:, None], live[None, :], 0.0), x)
    if dfn is not None:
        store_streams(dfn + share * ROWS * N * C, sums, k, c, (k < ROWS)[:, None] & (c < C)[None, :], C)


def gradient(
    shape: torch.Size,
    dtype: torch.dtype,
    *,
    G: Tensor | None = None,
    comb: Tensor | None = None,
    du: Tensor | None = None,
    pre: Tensor | None = None,
    X: Tensor | None = None,
    fn: Tensor | None = None,
    dp: Tensor | None = None,
    shrink: Tensor | None = None,
    needs_dfn: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """dX of `shape` and `dtype`, and the shares of dfn if needed. G without comb passes through unmixed."""
    dX = next(x for x in (G, du, X) if x is not None).new_empty(shape, dtype=dtype)
    (n, width), rows = shape[-2:], 1 if fn is None else fn.shape[0]
    tiling = TILING if dtype == torch.bfloat16 and n <= 4 and rows < 32 else GENERAL_TILING
    tokens, slabs = dX.numel() // (n * width), ceil_div(width, tiling.columns)
    shares = max(1, min(tiling.programs // slabs, ceil_div(tokens, 2 * tiling.tokens)))
    dfn = dX.new_empty((shares, rows, n * width), dtype=torch.float32) if needs_dfn else None
    gradient_kernel[(slabs, shares)](
        G, comb, du, pre, X, fn, dp, shrink, dX, dfn, tokens, n, width, rows, padded(rows),
        tiling.tokens, tiling.columns, tiling.stages, num_warps=tiling.warps,
    )  # fmt: skip
    return dX, dfn
