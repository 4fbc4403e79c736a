"""Attention from a few new tokens to the keys and values in the cache, which are [tokens, key heads, dim].

A program takes one key head of one row, and reads it once for all the query heads that share it: they stand in the
place of more queries. With too few rows to fill the card, several programs share the keys, and a second kernel joins
their results by their log-sums.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from areno.ops.attention.tiles import scores
from areno.ops.backend import MULTIPROCESSORS, ceil_div, has_large_shared_memory, power_of_two, rows_of
from areno.ops.decoding.cache import Buffer, Continuation
from areno.ops.decoding.kernels.places import memory_of, progress, spans, tokens_at
from areno.ops.decoding.reference import Scoring
from areno.ops.device import LOG2_E, dot, narrow, store
from areno.ops.heads import tile_width
from areno.ops.launch import Relaunched

QUERIES = tl.constexpr(16)
"""The fewest that a product takes."""
MOST_PARTS = tl.constexpr(16)
TILE_BYTES = 2**14
"""Of keys, and of values."""


@triton.jit
def _copy(SOURCE: tl.tensor, TARGET: tl.tensor, index: tl.tensor, WIDTH: tl.constexpr) -> None:
    column = tl.arange(0, triton.next_power_of_2(WIDTH))
    target = memory_of(TARGET, SOURCE.dtype.element_ty) + index * WIDTH
    tl.store(target + column, tl.load(SOURCE + column, column < WIDTH), column < WIDTH)


@Relaunched
@triton.jit(do_not_specialize=["length"])
def _remember(
    K: tl.tensor, V: tl.tensor, KEYS: tl.tensor, VALUES: tl.tensor, PLACES: tl.tensor, length: int,
    k_stride: int, v_stride: int, K_WIDTH: tl.constexpr, V_WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """A program copies all heads of one token."""
    index, row, own = tl.program_id(0).to(tl.int64), tl.program_id(0) // length, tl.program_id(0) % length
    _, past, new = progress(PLACES, row)
    if own < new:
        token = tokens_at(past + own, spans(PLACES, row))
        _copy(K + index * k_stride, KEYS, token, K_WIDTH)
        _copy(V + index * v_stride, VALUES, token, V_WIDTH)


@triton.jit
def _heads(X: tl.tensor, index: tl.tensor, exists: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    """The heads at `index` of a dense [all heads, DIM], with zeros up to what a product takes."""
    column = tl.arange(0, max(triton.next_power_of_2(DIM), 16))[None, :]
    return tl.load(X + index[:, None] * DIM + column, exists[:, None] & (column < DIM), 0.0)


@Relaunched
@triton.jit(do_not_specialize=["length", "window"])
def _attend(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, KEYS: tl.tensor, VALUES: tl.tensor, PLACES: tl.tensor, SINKS: tl.tensor,
    OUT: tl.tensor, LSE: tl.tensor, length: int, window: int, SCALE: tl.constexpr, SOFTCAP: tl.constexpr,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, V_DIM: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """OUT is [rows, length, heads, parts, V_DIM]. Only several parts need LSE, which is like it but for the last.

    K and V are each row's one new token, if the cache lacks it. Every program that reads it there writes it first.
    """
    GROUP: tl.constexpr = HEADS // KV_HEADS
    row, group = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    part, parts, query = tl.program_id(2), tl.num_programs(2), tl.program_id(1) * QUERIES + tl.arange(0, QUERIES)
    token, head = query // GROUP, group * GROUP + query % GROUP
    _, past, new = progress(PLACES, row)
    index, position, where = (row.to(tl.int64) * length + token) * HEADS + head, past + token, spans(PLACES, row)

    begin, end = tl.maximum(tl.min(position) - window + 1, 0), tl.max(tl.where(token < new, position + 1, 0))
    share = tl.cdiv(tl.maximum(end - begin, 0), parts * TILE) * TILE
    begin += part * share
    end = tl.minimum(end, begin + share)

    q = _heads(Q, index, token < length, DIM)
    keys, values = memory_of(KEYS, q.dtype), memory_of(VALUES, q.dtype)
    if K is not None:
        if new > 0:
            own = tokens_at(past, where) * KV_HEADS + group
            _copy(K + tl.program_id(0) * DIM, KEYS, own, DIM)
            _copy(V + tl.program_id(0) * V_DIM, VALUES, own, V_DIM)
        tl.debug_barrier()
    column = tl.arange(0, max(triton.next_power_of_2(V_DIM), 16))[None, :]
    out = tl.zeros((QUERIES, column.shape[1]), tl.float32)
    top, total = tl.full((QUERIES,), -1e30, tl.float32), tl.zeros((QUERIES,), tl.float32)
    if SINKS is not None:  # one more key in the first part, with a learnt score and no value
        top = tl.where(part == 0, tl.load(SINKS + head).to(tl.float32) * LOG2_E, top)
        total += tl.where(part == 0, 1.0, 0.0)
    for first in range(begin, end, TILE):
        key = first + tl.arange(0, TILE)
        cached = tokens_at(key, where) * KV_HEADS + group
        s, unit, _slope = scores(dot(q, tl.trans(_heads(keys, cached, key < end, DIM))), SCALE, SOFTCAP)
        distance = position[:, None] - key[None, :]
        s = tl.where((distance >= 0) & (distance < window) & (key < end)[None, :], s, -float("inf"))
        new_top = tl.maximum(top, tl.max(s, 1) * unit)
        p, decay = tl.exp2(s * unit - new_top[:, None]), tl.exp2(top - new_top)
        out = dot(narrow(p, q.dtype), _heads(values, cached, key < end, V_DIM), out * decay[:, None])
        top, total = new_top, total * decay + tl.sum(p, 1)

    index, total = index * parts + part, tl.maximum(total, 1e-30)  # some queries have no key in this part
    store(OUT + index[:, None] * V_DIM + column, out / total[:, None], (token < length)[:, None] & (column < V_DIM))
    if LSE is not None:
        tl.store(LSE + index, top + tl.log2(total), token < length)


@Relaunched
@triton.jit(do_not_specialize=["parts"])
def _join(PARTS: tl.tensor, LSE: tl.tensor, OUT: tl.tensor, parts: int, DIM: tl.constexpr) -> None:
    """A program takes one head of one token."""
    head, part = tl.program_id(0).to(tl.int64), tl.arange(0, MOST_PARTS)
    lse = tl.load(LSE + head * parts + part, part < parts, -float("inf"))
    weight = tl.exp2(lse - tl.max(lse))
    out = tl.sum(_heads(PARTS, head * parts + part, part < parts, DIM) * weight[:, None], 0) / tl.sum(weight)
    column = tl.arange(0, out.shape[0])
    store(OUT + head * DIM + column, out, column < DIM)


def remember(k: Tensor, v: Tensor, keys: Buffer, values: Buffer, continuation: Continuation) -> None:
    length, k, v = k.shape[1], rows_of(k.flatten(2)), rows_of(v.flatten(2))
    sizes = (length, k.stride(0), v.stride(0), k.shape[1], v.shape[1])
    _remember[(len(k),)](k, v, keys.address, values.address, continuation.places, *sizes)


def attend_to_cache(
    q: Tensor, k: Tensor, v: Tensor, keys: Buffer, values: Buffer, continuation: Continuation, scoring: Scoring
) -> Tensor:
    (rows, length, heads, dim), (kv_heads, v_dim) = q.shape, v.shape[2:]
    if length > 1:
        remember(k, v, keys, values, continuation)
    own = (k.contiguous(), v.contiguous()) if length == 1 else (None, None)
    grid = (rows * kv_heads, ceil_div(length * heads // kv_heads, QUERIES.value))
    parts = min(power_of_two(MULTIPROCESSORS // (grid[0] * grid[1])), MOST_PARTS.value)
    out = q.new_empty(rows, length, heads, v_dim)
    lse = q.new_empty(rows, length, heads, parts, dtype=torch.float32) if parts > 1 else None
    partial = out if lse is None else lse.new_empty(*lse.shape, v_dim)
    tile = min(TILE_BYTES // (tile_width(max(dim, v_dim)) * q.element_size()), 64)
    stages = 1 if tile < 32 else 4 if tile == 32 and has_large_shared_memory(q) else 2
    _attend[(*grid, parts)](
        q.contiguous(), *own, keys.address, values.address, continuation.places, scoring.sinks, partial, lse,
        length, scoring.window or 2**30, scoring.scale, scoring.softcap, heads, kv_heads, dim, v_dim, max(tile, 16),
        num_stages=stages,
    )  # fmt: skip
    if lse is not None:
        _join[(rows * length * heads,)](partial, lse, out, parts, v_dim)
    return out
