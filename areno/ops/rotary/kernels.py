"""Splits a q/k/v projection into heads, normalises them if asked, and rotates those of q and k.

    [low, high, rest] -> [low cos - high sin, high cos + low sin, rest]

qkv is [tokens, all heads, dim]; cos and sin are [tokens, 2 HALF]. A program takes one head of a few tokens. Values and
gates are copied, so that attention does not keep the whole projection alive.
"""

from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from areno.ops.backend import ceil_div, dense, power_of_two, rows_of
from areno.ops.device import both, store
from areno.ops.launch import Relaunched
from areno.ops.rebuild import rebuildable
from areno.ops.rotary.reference import Heads

TILE, WARPS = 2048, 4


@triton.jit
def _pieces(DIM: tl.constexpr, HALF: tl.constexpr) -> tuple[tl.tuple, tl.tuple]:
    """The columns of a head's low, high and, if it has any, remaining values; and which of them exist."""
    half = tl.arange(0, triton.next_power_of_2(HALF))[None, :]
    columns: tl.tuple = (half, HALF + half)
    exist: tl.tuple = (half < HALF, half < HALF)
    if 2 * HALF < DIM:
        rest = 2 * HALF + tl.arange(0, triton.next_power_of_2(DIM - 2 * HALF))[None, :]
        columns, exist = (half, HALF + half, rest), (half < HALF, half < HALF, rest < DIM)
    return columns, exist


@triton.jit
def _load(row: tl.tensor, columns: tl.tuple, exist: tl.tuple, live: tl.tensor, other: tl.constexpr) -> tl.tuple:
    pieces: tl.tuple = ()
    for i in tl.static_range(len(columns)):
        pieces += (tl.load(row + columns[i], live & exist[i], other).to(tl.float32),)
    return pieces


@triton.jit
def _inner(a: tl.tuple, b: tl.tuple) -> tl.tensor:
    total = tl.sum(a[0] * b[0] + a[1] * b[1], 1, keep_dims=True)
    if len(a) > 2:
        total += tl.sum(a[2] * b[2], 1, keep_dims=True)
    return total


@triton.jit
def _times(a: tl.tuple, b: tl.tuple, offset: tl.constexpr, factor: tl.tensor) -> tl.tuple:
    """a · (b + offset) · factor"""
    pieces: tl.tuple = ()
    for i in tl.static_range(len(a)):
        pieces += (a[i] * (b[i] + offset) * factor,)
    return pieces


@Relaunched
@triton.jit(do_not_specialize=["tokens", "heads", "kv_heads"])
def _rope(
    QKV: tl.tensor, Q: tl.tensor, K: tl.tensor, V: tl.tensor, GATE: tl.tensor, COS: tl.tensor, SIN: tl.tensor,
    WQ: tl.tensor, WK: tl.tensor, DQKV: tl.tensor, DW: tl.tensor,
    tokens: int, heads: int, kv_heads: int, qkv_stride: int,
    EPS: tl.constexpr, OFFSET: tl.constexpr, NORM_VALUES: tl.constexpr,
    DIM: tl.constexpr, HALF: tl.constexpr, TOKENS: tl.constexpr,
) -> None:  # fmt: skip
    """Writes Q, K, V and GATE. Where DQKV is given they hold gradients instead, and DQKV and DW are written."""
    first_key = heads if GATE is None else 2 * heads
    all_heads = first_key + 2 * kv_heads
    head = tl.program_id(0) % all_heads
    token = (tl.program_id(0) // all_heads).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    live, rotates = token < tokens, head < first_key + kv_heads
    normalised = rotates | NORM_VALUES
    if head >= first_key + kv_heads:
        split, count = V + (head - first_key - kv_heads) * DIM, kv_heads
    elif head >= first_key:
        split, count = K + (head - first_key) * DIM, kv_heads
    elif GATE is None:
        split, count = Q + head * DIM, heads
    else:
        split, count = (Q if head % 2 == 0 else GATE) + head // 2 * DIM, heads
        rotates, normalised = head % 2 == 0, head % 2 == 0
    split += token * count * DIM
    whole = QKV + token * qkv_stride + head * DIM if QKV is not None else None
    source, target = (whole, split) if DQKV is None else (split, DQKV + (token * all_heads + head) * DIM)

    columns, exist = _pieces(DIM, HALF)
    if not normalised:
        column = tl.arange(0, triton.next_power_of_2(DIM))[None, :]
        tl.store(target + column, tl.load(source + column, live & (column < DIM)), live & (column < DIM))
        return

    # A value head is a key head with no angle and a weight of 1.
    y = _load(source, columns, exist, live, 0.0)
    cos = _load(COS + token * (2 * HALF), columns[:2], exist, both(live, rotates), 1.0)
    sin = _load(SIN + token * (2 * HALF), columns[:2], exist, both(live, rotates), 0.0)
    if WQ is not None:
        x = y if DQKV is None else _load(whole, columns, exist, live, 0.0)
        scale = tl.where(live, tl.rsqrt(_inner(x, x) / DIM + EPS), 0.0)
        # Loaded for every token, it has the layout of the heads. As one row it would pull them through shared memory.
        weights = (WQ if head < first_key else WK) + 0 * token
        weight = _load(weights, columns, exist, both(live, rotates), 1.0 - OFFSET)
    if DQKV is None:
        if WQ is not None:
            y = _times(x, weight, OFFSET, scale)
        y = (y[0] * cos[0] - y[1] * sin[0], y[1] * cos[1] + y[0] * sin[1]) + y[2:]  # noqa: RUF005
    else:
        y = (y[0] * cos[0] + y[1] * sin[1], y[1] * cos[1] - y[0] * sin[0]) + y[2:]  # noqa: RUF005
        if DW is not None:
            for i in tl.static_range(len(y)):
                dw = tl.sum(y[i] * x[i] * scale, 0, keep_dims=True)
                tl.store(DW + tl.program_id(0).to(tl.int64) * DIM + columns[i], dw, exist[i])
        if WQ is not None:
            scaled, y = _times(y, weight, OFFSET, scale), ()
            along = _inner(scaled, x) * (scale * scale / DIM)
            for i in tl.static_range(len(x)):
                y += (scaled[i] - x[i] * along,)
    for i in tl.static_range(len(y)):
        store(target + columns[i], y[i], live & exist[i])


def _tile(dim: int, rotated: int) -> dict[str, int]:
    return {"DIM": dim, "HALF": rotated // 2, "TOKENS": max(TILE // power_of_two(dim), 1), "num_warps": WARPS}


def _forward(
    qkv: Tensor, cos: Tensor, sin: Tensor, wq: Tensor | None, wk: Tensor | None, kv_heads: int, gated: bool,
    form: tuple[float, float, bool],
) -> tuple[Heads, tuple[Any, ...]]:  # fmt: skip
    """The heads, and the kernel's sizes."""
    *leading, all_heads, dim = qkv.shape
    heads = (all_heads - 2 * kv_heads) // (2 if gated else 1)
    q, k, v = (qkv.new_empty(*leading, count, dim) for count in (heads, kv_heads, kv_heads))
    gate, qkv, tile = torch.empty_like(q) if gated else None, rows_of(qkv.flatten(-2)), _tile(dim, cos.shape[-1])
    sizes = (len(qkv), heads, kv_heads, qkv.stride(0), *form)
    grid = (ceil_div(len(qkv), tile["TOKENS"]) * all_heads,)
    _rope[grid](qkv, q, k, v, gate, cos, sin, wq, wk, None, None, *sizes, **tile)
    return Heads(q, k, v, gate), sizes


def _queries(qkv: Tensor, cos: Tensor, sin: Tensor, wq: Tensor, kv_heads: int, **options: Any) -> Tensor:
    return _forward(qkv[..., : qkv.shape[-2] - 2 * kv_heads, :], cos, sin, wq, wq, 0, **options)[0].q


class SplitAndRope(torch.autograd.Function):
    """Gives q, k, v and the gates, which are None unless `gated`."""

    @staticmethod
    def forward(
        ctx: Any, qkv: Tensor, cos: Tensor, sin: Tensor, kv_heads: int, gated: bool,
        wq: Tensor | None, wk: Tensor | None, eps: float, offset: float, norm_values: bool,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:  # fmt: skip
        ctx.all_heads, form = qkv.shape[-2], (eps, offset, norm_values)
        cos, sin = (table.expand(*qkv.shape[:-2], -1).contiguous() for table in (cos, sin))
        (q, k, v, gate), ctx.sizes = _forward(qkv, cos, sin, wq, wk, kv_heads, gated, form)
        ctx.save_for_backward(None if wq is None else qkv, cos, sin, wq, wk)
        if wq is not None:  # the norm keeps qkv, so attention need not keep the queries as well
            rebuildable(q, partial(_queries, kv_heads=kv_heads, gated=gated, form=form), qkv, cos, sin, wq)
        return q, k, v, gate

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dq: Tensor, dk: Tensor, dv: Tensor, d_gate: Tensor | None) -> tuple[Tensor | None, ...]:
        qkv, cos, sin, wq, wk = ctx.saved_tensors
        (tokens, _, kv_heads), dim = ctx.sizes[:3], dq.shape[-1]
        dqkv, tile = dq.new_empty(*dq.shape[:-2], ctx.all_heads, dim), _tile(dim, cos.shape[-1])
        blocks = ceil_div(tokens, tile["TOKENS"])
        dw = dq.new_zeros(blocks, ctx.all_heads, dim, dtype=torch.float32) if any(ctx.needs_input_grad[5:7]) else None
        qkv = None if qkv is None else rows_of(qkv.flatten(-2))
        _rope[(blocks * ctx.all_heads,)](
            qkv, *map(dense, (dq, dk, dv, d_gate)), cos, sin, wq, wk, dqkv, dw, *ctx.sizes, **tile
        )
        dwq = dwk = None
        if dw is not None:
            dwq, dwk, _ = (x.sum((0, 1)) for x in dw.split([ctx.all_heads - 2 * kv_heads, kv_heads, kv_heads], 1))
        return dqkv, None, None, None, None, dwq, dwk, None, None, None
