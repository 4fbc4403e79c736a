"""Splits a q/k/v projection into heads, normalises those of q and k if asked, and rotates them.

    [low, high, rest] -> [low cos - high sin, high cos + low sin, rest]

qkv is [tokens, heads + 2 kv_heads, dim]; cos and sin are [tokens, 2 HALF]. A program takes one head of a few tokens.
v is copied, so that attention does not keep the whole projection alive. The norm needs `rest` to be empty.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from areno.ops.backend import ceil_div, power_of_two, rows_of
from areno.ops.device import store
from areno.ops.launch import Relaunched

TILE, WARPS = 2048, 4


@triton.jit
def _load_halves(row: tl.tensor, inside: tl.tensor, HALF: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    return tl.load(row, inside, 0.0).to(tl.float32), tl.load(row + HALF, inside, 0.0).to(tl.float32)


@triton.jit
def _copy(source: tl.tensor, target: tl.tensor, live: tl.tensor, START: tl.constexpr, END: tl.constexpr) -> None:
    if START < END:
        column = START + tl.arange(0, triton.next_power_of_2(END - START))[None, :]
        tl.store(target + column, tl.load(source + column, live & (column < END)), live & (column < END))


@Relaunched
@triton.jit(do_not_specialize=["tokens"])
def _rope(
    QKV: tl.tensor, Q: tl.tensor, K: tl.tensor, V: tl.tensor, COS: tl.tensor, SIN: tl.tensor,
    WQ: tl.tensor, WK: tl.tensor, DQKV: tl.tensor, DW: tl.tensor,
    tokens: int, heads: int, kv_heads: int, qkv_stride: int, EPS: tl.constexpr, OFFSET: tl.constexpr,
    DIM: tl.constexpr, HALF: tl.constexpr, TOKENS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Writes Q, K and V. Where DQKV is given they hold gradients instead, and DQKV and DW are written."""
    all_heads = heads + 2 * kv_heads
    head = tl.program_id(0) % all_heads
    token = (tl.program_id(0) // all_heads).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    live = token < tokens
    inside = live & (column < HALF)
    if head < heads:
        split = Q + (token * heads + head) * DIM
    elif head < heads + kv_heads:
        split = K + (token * kv_heads + head - heads) * DIM
    else:
        split = V + (token * kv_heads + head - heads - kv_heads) * DIM
    if DQKV is None:
        source, target = QKV + token * qkv_stride + head * DIM, split
    else:
        source, target = split, DQKV + (token * all_heads + head) * DIM

    if head >= heads + kv_heads:
        _copy(source, target, live, 0, DIM)
    else:
        low, high = _load_halves(source + column, inside, HALF)
        cos_low, cos_high = _load_halves(COS + token * (2 * HALF) + column, inside, HALF)
        sin_low, sin_high = _load_halves(SIN + token * (2 * HALF) + column, inside, HALF)
        if WQ is not None:
            x_low, x_high = _load_halves(QKV + token * qkv_stride + head * DIM + column, inside, HALF)
            scale = tl.rsqrt(tl.sum(x_low * x_low + x_high * x_high, 1, keep_dims=True) / DIM + EPS)
            scale = tl.where(live, scale, 0.0)
            x_low, x_high = x_low * scale, x_high * scale
            w_low, w_high = _load_halves((WQ if head < heads else WK) + column, column < HALF, HALF)
            w_low, w_high = w_low + OFFSET, w_high + OFFSET
        if DQKV is None:
            if WQ is not None:
                low, high = x_low * w_low, x_high * w_high
            low, high = low * cos_low - high * sin_low, high * cos_high + low * sin_high
        else:
            low, high = low * cos_low + high * sin_high, high * cos_high - low * sin_low
            if DW is not None:
                dw = DW + tl.program_id(0).to(tl.int64) * DIM + column
                tl.store(dw, tl.sum(low * x_low, 0, keep_dims=True), column < HALF)
                tl.store(dw + HALF, tl.sum(high * x_high, 0, keep_dims=True), column < HALF)
            if WQ is not None:
                low, high = low * w_low, high * w_high
                along = tl.sum(low * x_low + high * x_high, 1, keep_dims=True) / DIM
                low, high = scale * (low - x_low * along), scale * (high - x_high * along)
        store(target + column, low, inside)
        store(target + column + HALF, high, inside)
        _copy(source, target, live, 2 * HALF, DIM)


def _tile(dim: int, rotated: int) -> dict[str, int]:
    tokens = max(TILE // power_of_two(dim), 1)
    return {"DIM": dim, "HALF": rotated // 2, "TOKENS": tokens, "COLUMNS": power_of_two(rotated // 2)}


class SplitAndRope(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, qkv: Tensor, cos: Tensor, sin: Tensor, kv_heads: int,
        wq: Tensor | None, wk: Tensor | None, eps: float, offset: float,
    ) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
        *leading, all_heads, dim = qkv.shape
        heads = all_heads - 2 * kv_heads
        q, k, v = (qkv.new_empty(*leading, count, dim) for count in (heads, kv_heads, kv_heads))
        cos, sin = (table.expand(*leading, -1).contiguous() for table in (cos, sin))
        qkv, tile = rows_of(qkv.flatten(-2)), _tile(dim, cos.shape[-1])
        ctx.sizes = (len(qkv), heads, kv_heads, qkv.stride(0), eps, offset)
        grid = (ceil_div(len(qkv), tile["TOKENS"]) * all_heads,)
        _rope[grid](qkv, q, k, v, cos, sin, wq, wk, None, None, *ctx.sizes, **tile, num_warps=WARPS)
        ctx.save_for_backward(None if wq is None else qkv, cos, sin, wq, wk)
        return q, k, v

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dq: Tensor, dk: Tensor, dv: Tensor) -> tuple[Tensor | None, ...]:
        qkv, cos, sin, wq, wk = ctx.saved_tensors
        tokens, heads, kv_heads = ctx.sizes[:3]
        all_heads, dim = heads + 2 * kv_heads, dq.shape[-1]
        dqkv, tile = dq.new_empty(*dq.shape[:-2], all_heads, dim), _tile(dim, cos.shape[-1])
        blocks = ceil_div(tokens, tile["TOKENS"])
        dw = dq.new_empty(blocks, all_heads, dim, dtype=torch.float32) if any(ctx.needs_input_grad[4:6]) else None
        _rope[(blocks * all_heads,)](
            qkv, dq.contiguous(), dk.contiguous(), dv.contiguous(), cos, sin, wq, wk, dqkv, dw,
            *ctx.sizes, **tile, num_warps=WARPS,
        )  # fmt: skip
        if dw is None:
            return dqkv, None, None, None, None, None, None, None
        dwq, dwk = dw[:, :heads].sum((0, 1)), dw[:, heads : heads + kv_heads].sum((0, 1))
        return dqkv, None, None, None, dwq.to(wq.dtype), dwk.to(wk.dtype), None, None
