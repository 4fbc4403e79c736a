"""One pass over the streams X [tokens, n, C] that gives any of:

    collapsed   = Σᵢ weightsᵢ Xᵢ       [tokens, C]       a sublayer's input; backward, the gradient of its output
    dots[i]     = ⟨Xᵢ, v⟩              [tokens, n]       the gradient of pre or of post
    gram[i, j]  = ⟨Xᵢ, Gⱼ⟩             [tokens, n, n]    the gradient of comb

A program walks the whole rows of its tokens, so no sum crosses programs.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from areno.ops.backend import ceil_div
from areno.ops.device import zeros
from areno.ops.launch import Relaunched
from areno.ops.mhc.kernels.tiles import (
    Tiling,
    coefficients,
    fold,
    load_streams,
    store_streams,
    token_numbers,
    weigh,
)

TILING = Tiling(tokens=1, columns=1024, warps=4, stages=3)
GRAM_TILING = Tiling(tokens=1, columns=256, warps=1, stages=3)
"""One warp a token, which adds up its n² sums without a barrier."""


@triton.jit
def _add_dots(sums: tl.tuple, left: tl.tuple, right: tl.tuple) -> tl.tuple:
    added: tl.tuple = ()
    for i in tl.static_range(len(left)):
        for j in tl.static_range(len(right)):
            added += (sums[i * len(right) + j] + fold(left[i].to(tl.float32) * right[j].to(tl.float32)),)
    return added


@triton.jit
def _store_dots(out: tl.tensor, sums: tl.tuple, t: tl.tensor, live: tl.tensor) -> None:
    for k in tl.static_range(len(sums)):
        tl.store(out + t * len(sums) + k, tl.sum(sums[k], axis=1), live)


@Relaunched
@triton.jit(do_not_specialize=["tokens"])
def read_kernel(
    X: tl.tensor,
    weights: tl.tensor,
    v: tl.tensor,
    G: tl.tensor,
    collapsed: tl.tensor,
    dots: tl.tensor,
    gram: tl.tensor,
    tokens: int,
    N: tl.constexpr,
    C: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    # The last tokens come first. The kernels before and after go the other way, so each starts in the L2 cache.
    t = token_numbers(tl.num_programs(0) - 1 - tl.program_id(0), TOKENS)
    live = t < tokens
    dot_sums, gram_sums = zeros(N, TOKENS, COLUMNS // 8), zeros(N * N, TOKENS, COLUMNS // 8)
    if weights is not None:
        columns = coefficients(weights, t, live, N)
    for start in tl.range(0, C, COLUMNS, num_stages=STAGES):
        c = start + tl.arange(0, COLUMNS)
        mask = live[:, None] & (c < C)[None, :]
        x = load_streams(X, t, c, mask, N, C)
        if v is not None:
            dot_sums = _add_dots(dot_sums, x, load_streams(v, t, c, mask, 1, C))
        if G is not None:
            gram_sums = _add_dots(gram_sums, x, load_streams(G, t, c, mask, N, C))
        if weights is not None:
            store_streams(collapsed, (weigh(x, columns),), t, c, mask, C)
    if v is not None:
        _store_dots(dots, dot_sums, t, live)
    if G is not None:
        _store_dots(gram, gram_sums, t, live)


def read(
    X: Tensor, *, weights: Tensor | None = None, v: Tensor | None = None, G: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """(collapsed, dots, gram), each None without its operand. `collapsed` takes the dtype of `v`, or else of `X`."""
    *lead, n, width = X.shape
    tokens, tiling = X.numel() // (n * width), (TILING if G is None else GRAM_TILING).fitted(width)
    collapsed = None if weights is None else (X if v is None else v).new_empty((*lead, width))
    dots = None if v is None else X.new_empty((*lead, n), dtype=torch.float32)
    gram = None if G is None else X.new_empty((*lead, n, n), dtype=torch.float32)
    read_kernel[(ceil_div(tokens, tiling.tokens),)](
        X, weights, v, G, collapsed, dots, gram, tokens, n, width,
        tiling.tokens, tiling.columns, tiling.stages, num_warps=tiling.warps,
    )  # fmt: skip
    return collapsed, dots, gram  # type: ignore[return-value]
