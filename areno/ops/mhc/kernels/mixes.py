"""From the projection's partial sums to a site's coefficients, and back. A few dozen numbers a token.

    m = Σ products · rstd,  rstd = (Σ squares / width + eps)^-½                                  normalise
    z = scale · m + base,   pre = σ(z) + eps,  post = post_mult σ(z) + post_eps,  comb = sinkhorn(z)    split

A launch runs either stage or both, by which tensors it is given. m has up to three sections (pre, post, comb), one
for each entry of `scale`. With ITERS = 0, comb is left as logits.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from areno.ops.backend import ceil_div
from areno.ops.device import store
from areno.ops.launch import Relaunched
from areno.ops.mhc.kernels.sinkhorn import balance, balance_backward, cells
from areno.ops.mhc.kernels.tiles import padded, token_numbers
from areno.ops.mhc.reference import Mixing

TOKENS, WARPS = 8, 1


@triton.jit
def _scales(scale: tl.tensor, k: tl.tensor, N: tl.constexpr, ROWS: tl.constexpr) -> tl.tensor:
    return tl.load(scale + tl.minimum(k // N, 2), k < ROWS, 0.0).to(tl.float32)


@triton.jit
def _comb_logits(m: tl.tensor, scale: tl.tensor, base: tl.tensor, live: tl.tensor, N: tl.constexpr) -> tl.tensor:
    """The last section of z, as matrices. Read from memory in this shape, a thread gets a whole row of one."""
    k = 2 * N + cells(N)
    mixes = tl.load(m[:, :, None] + k, live[:, :, None], 0.0)
    return tl.load(scale + 2).to(tl.float32) * mixes + tl.load(base + k).to(tl.float32)


@triton.jit
def _sigmoid_slope(z: tl.tensor) -> tl.tensor:
    decay = tl.exp(-tl.abs(z))  # σ(1 − σ) would lose its digits where σ is near 1
    return decay / ((1 + decay) * (1 + decay))


@Relaunched
@triton.jit(do_not_specialize=["tokens", "parts"])
def mixes_kernel(
    partials: tl.tensor,
    m: tl.tensor,
    rstd: tl.tensor,
    scale: tl.tensor,
    base: tl.tensor,
    pre: tl.tensor,
    post: tl.tensor,
    comb: tl.tensor,
    tokens: int,
    parts: int,
    N: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    PADDED: tl.constexpr,
    TOKENS: tl.constexpr,
    EPS: tl.constexpr,
    NORM_EPS: tl.constexpr,
    ITERS: tl.constexpr,
    POST_MULT: tl.constexpr,
    POST_EPS: tl.constexpr,
) -> None:
    t, k = token_numbers(tl.program_id(0), TOKENS)[:, None], tl.arange(0, PADDED)[None, :]
    live = t < tokens
    if partials is None:
        mixes = tl.load(m + t * ROWS + k, live & (k < ROWS), 0.0)
    else:
        sums = tl.zeros((TOKENS, PADDED), tl.float32)
        for first in range(0, parts, 8):
            for later in tl.static_range(8):  # so that eight loads are under way at once
                part = first + later
                # Not `live & (part < parts)`: the interpreter broadcasts a scalar condition as integers.
                exists = t < tl.where(part < parts, tokens, 0)
                sums += tl.load(partials + (part * tokens + t) * PADDED + k, exists, 0.0)
        squares = tl.sum(tl.where(k == ROWS, sums, 0.0), axis=1, keep_dims=True)
        inverse = 1 / tl.sqrt_rn(squares / WIDTH + NORM_EPS)
        mixes = sums * inverse
        tl.store(rstd + t, inverse, live)
        tl.store(m + t * ROWS + k, mixes, live & (k < ROWS))

    if pre is not None:
        z = _scales(scale, k, N, ROWS) * mixes + tl.load(base + k, k < ROWS, 0.0).to(tl.float32)
        tl.store(pre + t * N + k, tl.sigmoid(z) + EPS, live & (k // N == 0))
    if post is not None:
        tl.store(post + t * N + k - N, POST_MULT * tl.sigmoid(z) + POST_EPS, live & (k // N == 1))
    if comb is not None:
        tl.debug_barrier()  # m may have been stored by another thread
        matrices = _comb_logits(m + t * ROWS, scale, base, live, N)
        if ITERS:
            matrices = balance(matrices, ITERS, EPS)
        tl.store(comb + t[:, :, None] * N * N + cells(N), matrices, live[:, :, None])


@triton.jit
def _store_shares(
    shares: tl.tensor, dz: tl.tensor, m: tl.tensor, k: tl.tensor, N: tl.constexpr, ROWS: tl.constexpr
) -> None:
    """This program's column of `shares` [rows + 3, programs]: its tokens' part of dbase, then of dscale."""
    share, by_column = tl.sum(dz, axis=0, keep_dims=True), tl.sum(dz * m, axis=0, keep_dims=True)
    column, programs = shares + tl.program_id(0), tl.num_programs(0)
    tl.store(column + k * programs, share, k < ROWS)
    for section in tl.static_range(3):
        total = tl.sum(tl.where(tl.minimum(k // N, 2) == section, by_column, 0.0))
        tl.store(column + (ROWS + section) * programs, total)


@Relaunched
@triton.jit(do_not_specialize=["tokens"])
def mixes_backward_kernel(
    m: tl.tensor,
    rstd: tl.tensor,
    scale: tl.tensor,
    base: tl.tensor,
    dpre: tl.tensor,
    dpost: tl.tensor,
    dcomb: tl.tensor,
    dm: tl.tensor,
    dp: tl.tensor,
    shrink: tl.tensor,
    shares: tl.tensor,
    tokens: int,
    N: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    PADDED: tl.constexpr,
    TOKENS: tl.constexpr,
    EPS: tl.constexpr,
    ITERS: tl.constexpr,
    POST_MULT: tl.constexpr,
) -> None:
    t, k = token_numbers(tl.program_id(0), TOKENS)[:, None], tl.arange(0, PADDED)[None, :]
    live = t < tokens
    mixes = tl.load(m + t * ROWS + k, live & (k < ROWS), 0.0)
    if dm is not None:
        grad = tl.load(dm + t * ROWS + k, live & (k < ROWS), 0.0)
    else:
        scales = _scales(scale, k, N, ROWS)
        z = scales * mixes + tl.load(base + k, k < ROWS, 0.0).to(tl.float32)
        dz = tl.load(dpre + t * N + k, live & (k // N == 0), 0.0)
        if dpost is not None:
            dz += POST_MULT * tl.load(dpost + t * N + k - N, live & (k // N == 1), 0.0)
        dz *= _sigmoid_slope(z)
        if dcomb is not None:
            matrices = tl.load(dcomb + t[:, :, None] * N * N + cells(N), live[:, :, None], 0.0)
            if ITERS:
                matrices = balance_backward(_comb_logits(m + t * ROWS, scale, base, live, N), matrices, ITERS, EPS)
            inside = (k >= 2 * N) & (k < ROWS)
            entries = tl.broadcast_to(tl.where(inside, k - 2 * N, 0), (TOKENS, PADDED))
            dz = tl.where(inside, tl.gather(tl.reshape(matrices, (TOKENS, N * N)), entries, axis=1), dz)
        _store_shares(shares, dz, mixes, k, N, ROWS)
        grad = scales * dz
    if rstd is not None:
        inverse = tl.load(rstd + t, live, 0.0)
        tl.store(shrink + t, tl.sum(grad * mixes, axis=1, keep_dims=True) * inverse * inverse / WIDTH, live)
        grad *= inverse
    store(dp + t * PADDED + k, grad, live)


def _tile(n: int) -> int:
    return TOKENS * 16 // max(n * n, 16)


def mixes(
    n: int,
    mixing: Mixing,
    *,
    partials: Tensor | None = None,
    fn: Tensor | None = None,
    m: Tensor | None = None,
    scale: Tensor | None = None,
    base: Tensor | None = None,
) -> tuple[Any, ...]:
    """(m, rstd, pre, post, comb), from the `partials` of a product with `fn`, or from `m`. None where not asked for."""
    rstd, parts, width = None, 0, 0
    if partials is not None and fn is not None:
        (parts, *lead, _), (rows, width) = partials.shape, fn.shape
        m, rstd = partials.new_empty((*lead, rows)), partials.new_empty(lead)
    assert m is not None
    *lead, rows = m.shape
    sections, tokens = 0 if scale is None else scale.numel(), m.numel() // rows
    made = [m.new_empty((*lead, *shape)) if s < sections else None for s, shape in enumerate([(n,), (n,), (n, n)])]
    mixes_kernel[(ceil_div(tokens, _tile(n)),)](
        partials, m, rstd, scale, base, *made, tokens, parts, n, width, rows, padded(rows), _tile(n), *mixing,
        num_warps=WARPS,
    )  # fmt: skip
    return m, rstd, *made


def mixes_backward(
    n: int,
    mixing: Mixing,
    m: Tensor,
    *,
    scale: Tensor | None = None,
    base: Tensor | None = None,
    grads: tuple[Tensor | None, Tensor | None, Tensor | None] = (None, None, None),
    dm: Tensor | None = None,
    rstd: Tensor | None = None,
    X: Tensor | None = None,
) -> tuple[Any, ...]:
    """(dp, shrink, the shares of dbase and dscale), from the `grads` of pre, post and comb or from `dm`.

    dp [..., padded rows] and shrink are what `gradient.py` takes. Without `rstd` and `X`, dp is the gradient of m.
    """
    *lead, rows = m.shape
    tokens = m.numel() // rows
    programs = ceil_div(tokens, _tile(n))
    # The products with dp take bfloat16 beside bfloat16 streams, like any linear layer's. float16 lacks the range.
    dtype = torch.bfloat16 if X is not None and X.dtype == torch.bfloat16 else torch.float32
    width = 0 if X is None else X.shape[-2] * X.shape[-1]
    dp, shrink = m.new_empty((*lead, padded(rows)), dtype=dtype), None if rstd is None else torch.empty_like(rstd)
    shares = None if scale is None else m.new_empty((rows + 3, programs))
    mixes_backward_kernel[(programs,)](
        m, rstd, scale, base, *grads, dm, dp, shrink, shares, tokens, n, width, rows, padded(rows), _tile(n),
        mixing.eps, mixing.iters, mixing.post_mult, num_warps=WARPS,
    )  # fmt: skip
    return dp, shrink, shares


def scale_and_base(total: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """dscale and dbase, from the sum of their shares."""
    return total[-3:][: scale.numel()], total[:-3]
