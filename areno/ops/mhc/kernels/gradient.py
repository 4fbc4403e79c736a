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

from areno.ops.backend import ceil_div, has_large_shared_memory
from areno.ops.device import dot, narrow, store
from areno.ops.mhc.kernels.tiles import Tiling, coefficient, load_streams, padded, token_numbers, weigh, zeros

TILING = Tiling(tokens=16, columns=64, warps=4, stages=3, programs=264)
NARROW_TILING = Tiling(tokens=16, columns=32, warps=2, stages=3, programs=512)
"""Before Hopper, Triton gives every warp all columns of a tile, and a wider one would spill."""
GENERAL_TILING = Tiling(tokens=16, columns=16, warps=4, programs=512)
"""For float32 products, and for eight streams."""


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
    sums = zeros(N, COLUMNS, PADDED)
    for tile in tl.range(share, tl.cdiv(tokens, TOKENS), tl.num_programs(1), num_stages=STAGES):
        t = token_numbers(tile, TOKENS)
        live = t < tokens
        mask = live[:, None] & (c < C)[None, :]
        if G is not None:
            g = load_streams(G, t, c, mask, N, C)
        if du is not None:
            du_tile = load_streams(du, t, c, mask, 1, C)[0].to(tl.float32)
        if fn is not None:
            x = load_streams(X, t, c, mask, N, C)
            dp_tile = tl.load(dp + t[:, None] * PADDED + k[None, :], live[:, None], 0.0)
        added: tl.tuple = ()
        for i in tl.static_range(N):
            dx = tl.zeros((TOKENS, COLUMNS), tl.float32)
            if G is not None:
                dx = g[i].to(tl.float32) if comb is None else weigh(g, comb + (t * N + i) * N, 1, live)
            if du is not None:
                dx += coefficient(pre + t * N + i, live) * du_tile
            if fn is not None:
                dx -= coefficient(shrink + t, live) * x[i].to(tl.float32)
                dx = dot(dp_tile, slabs[i], dx)
            store(dX + (t[:, None] * N + i) * C + c[None, :], dx, mask)
            added += (sums[i] if dfn is None else dot(tl.trans(x[i].to(dp_tile.dtype)), dp_tile, sums[i]),)
        sums = added
    if dfn is not None:
        for i in tl.static_range(N):
            at = ((share * ROWS + k[None, :]) * N + i) * C + c[:, None]
            tl.store(dfn + at, sums[i], (k[None, :] < ROWS) & (c[:, None] < C))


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
    """dX of `shape` and `dtype`, and dfn in float32 where it is needed. G without comb passes through unmixed."""
    dX = next(x for x in (G, du, X) if x is not None).new_empty(shape, dtype=dtype)
    (n, width), rows = shape[-2:], 1 if fn is None else fn.shape[0]
    tiling = GENERAL_TILING
    if dtype == torch.bfloat16 and n <= 4 and rows <= 32:
        tiling = TILING if has_large_shared_memory(dX) else NARROW_TILING
    tokens, slabs = dX.numel() // (n * width), ceil_div(width, tiling.columns)
    shares = max(1, min(tiling.programs // slabs, ceil_div(tokens, 2 * tiling.tokens)))
    dfn = dX.new_empty((shares, rows, n * width), dtype=torch.float32) if needs_dfn else None
    gradient_kernel[(slabs, shares)](
        G, comb, du, pre, X, fn, dp, shrink, dX, dfn, tokens, n, width, rows, padded(rows),
        tiling.tokens, tiling.columns, tiling.stages, num_warps=tiling.warps,
    )  # fmt: skip
    return dX, None if dfn is None else dfn.sum(0)
