"""The write-back of one site, or of several in a row:  X'ⱼ = postⱼ y + Σᵢ comb[i, j] Xᵢ.

A program holds one tile of the streams in registers and carries it through all the sites, so each further site costs
one read of y and one write of X'. The streams are rounded after every site, as they are between separate launches.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from areno.ops.backend import ceil_div
from areno.ops.device import narrow
from areno.ops.launch import Relaunched
from areno.ops.mhc.kernels.tiles import Tiling, coefficients, load_streams, store_streams, token_numbers, weigh

TILING = Tiling(tokens=1, columns=512, warps=2)


@triton.jit
def _pick(pointers: tl.tuple, site: tl.tensor) -> tl.tensor:
    """pointers[site] at run time. Unrolling the loop over the sites instead takes many seconds to compile."""
    picked = pointers[0]
    for k in tl.static_range(1, len(pointers)):
        if site == k:
            picked = pointers[k]
    return picked


@triton.jit
def _write_back(x: tl.tuple, y: tl.tensor, post: tl.tensor, comb: tl.tensor, t: tl.tensor, live: tl.tensor) -> tl.tuple:
    N: tl.constexpr = len(x)
    posts = coefficients(post, t, live, N)
    if comb is not None:
        combs = coefficients(comb, t, live, N * N)
    written: tl.tuple = ()
    for j in tl.static_range(N):
        mixed = x[j].to(tl.float32) if comb is None else weigh(x, combs[j::N])
        mixed = tl.fma(posts[j], y.to(tl.float32), mixed)
        written += (narrow(mixed, x[j].dtype),)
    return written


@triton.jit
def _tile(tokens: tl.tensor, C: tl.constexpr, TOKENS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    ACROSS: tl.constexpr = (C + COLUMNS - 1) // COLUMNS
    t = token_numbers(tl.program_id(0) // ACROSS, TOKENS)
    c = tl.program_id(0) % ACROSS * COLUMNS + tl.arange(0, COLUMNS)
    return t, c, t < tokens, (t < tokens)[:, None] & (c < C)[None, :]


@Relaunched
@triton.jit(do_not_specialize=["tokens"])
def write_kernel(
    X: tl.tensor,
    y: tl.tensor,
    post: tl.tensor,
    comb: tl.tensor,
    out: tl.tensor,
    tokens: int,
    N: tl.constexpr,
    C: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    t, c, live, mask = _tile(tokens, C, TOKENS, COLUMNS)
    x = _write_back(load_streams(X, t, c, mask, N, C), load_streams(y, t, c, mask, 1, C)[0], post, comb, t, live)
    store_streams(out, x, t, c, mask, C)


@Relaunched
@triton.jit(do_not_specialize=["tokens"])
def recompute_kernel(
    X: tl.tensor,
    pres: tl.tuple,
    ys: tl.tuple,
    posts: tl.tuple,
    combs: tl.tuple,
    inputs: tl.tuple,
    streams: tl.tuple,
    tokens: int,
    N: tl.constexpr,
    C: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    t, c, live, mask = _tile(tokens, C, TOKENS, COLUMNS)
    x = load_streams(X, t, c, mask, N, C)
    for site in range(len(ys)):
        if len(pres) > 0:
            store_streams(_pick(inputs, site), (weigh(x, coefficients(_pick(pres, site), t, live, N)),), t, c, mask, C)
        y = load_streams(_pick(ys, site), t, c, mask, 1, C)[0]
        x = _write_back(x, y, _pick(posts, site), _pick(combs, site) if len(combs) > 0 else None, t, live)
        store_streams(_pick(streams, site), x, t, c, mask, C)


def _launch(kernel: Any, X: Tensor, *tensors: Any) -> None:
    n, width = X.shape[-2:]
    tokens, tiling = X.numel() // (n * width), TILING.fitted(width)
    programs = ceil_div(tokens, tiling.tokens) * ceil_div(width, tiling.columns)
    kernel[(programs,)](X, *tensors, tokens, n, width, tiling.tokens, tiling.columns, num_warps=tiling.warps)


def write(y: Tensor, X: Tensor, post: Tensor, comb: Tensor | None) -> Tensor:
    out = torch.empty_like(X)
    _launch(write_kernel, X, y, post, comb, out)
    return out


def recompute(
    X: Tensor, pres: Sequence[Tensor], ys: Sequence[Tensor], posts: Sequence[Tensor], combs: Sequence[Tensor | None]
) -> tuple[list[Tensor], list[Tensor]]:
    """Each site's input, unless `pres` is empty, and the streams after each site."""
    *lead, n, width = X.shape
    # The kernel's loop needs all sites alike. Under autocast, a model's sublayers may give different dtypes.
    if any(y.dtype != ys[0].dtype for y in ys):
        ys = [y.float() for y in ys]
    if all(comb is None for comb in combs):
        combs = ()
    combs = [torch.eye(n, device=X.device).repeat(*lead, 1, 1) if comb is None else comb for comb in combs]
    inputs, streams = [X.new_empty((*lead, width)) for _ in pres], [X.new_empty(X.shape) for _ in ys]
    _launch(recompute_kernel, X, *map(tuple, (pres, ys, posts, combs, inputs, streams)))
    return inputs, streams
