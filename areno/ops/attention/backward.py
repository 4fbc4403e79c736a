"""ds = p (dout vᵀ - delta) with delta = Σ dout · out; then dq = ds k, dk = dsᵀ q and dv = pᵀ dout.

Two kernels rebuild p from the saved log-sum: one owns a tile of queries, the other a tile of keys with all the query
heads that share them. That is two products more than one kernel with atomic adds, and repeats bit for bit.
"""

import triton
import triton.language as tl

from areno.ops.attention.tiles import load_head, padded, scores, store_head, visible_keys, walk
from areno.ops.device import dot, narrow


@triton.jit(do_not_specialize=["length", "window"])
def attention_query_gradient(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, STARTS: tl.tensor, OUT: tl.tensor, LSE: tl.tensor, DOUT: tl.tensor,
    DELTA: tl.tensor, DQ: tl.tensor, length: int, window: int, SCALE: tl.constexpr,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, SOFTCAP: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """Also writes DELTA, laid out like LSE, for the other kernel."""
    head, row, tiles = tl.program_id(0) % HEADS, tl.program_id(0) // HEADS, tl.num_programs(1)
    query = (tiles - 1 - tl.program_id(1)) * QUERIES + tl.arange(0, QUERIES)
    tokens = row.to(tl.int64) * length
    q_head, kv_head = (tokens * HEADS + head) * DIM, (tokens * KV_HEADS + head // (HEADS // KV_HEADS)) * DIM
    first_key, begin, clear, edge, end = visible_keys(STARTS + tokens, query, length, window, KEYS)

    q = load_head(Q + q_head, query, length, HEADS, DIM, True)
    dout = load_head(DOUT + q_head, query, length, HEADS, DIM, True)
    delta = tl.sum(dout.to(tl.float32) * load_head(OUT + q_head, query, length, HEADS, DIM, True).to(tl.float32), 1)
    statistic = tl.program_id(0).to(tl.int64) * padded(length) + query
    tl.store(DELTA + statistic, delta)
    lse = tl.load(LSE + statistic, query < length, 0.0)
    dq = tl.zeros(q.shape, tl.float32)
    for MASKED in tl.static_range(2):
        start, stop, gap = walk(begin, clear, edge, end, MASKED)
        for first in range(start, stop, KEYS):
            key = tl.where(first < clear, first, first + gap) + tl.arange(0, KEYS)
            k = load_head(K + kv_head, key, length, KV_HEADS, DIM, MASKED)
            v = load_head(V + kv_head, key, length, KV_HEADS, DIM, MASKED)
            s, unit, slope = scores(q, k, SCALE, SOFTCAP)
            dp = dot(dout, tl.trans(v))
            if MASKED:
                s = tl.where((key[None, :] >= first_key[:, None]) & (key[None, :] <= query[:, None]), s, -float("inf"))
            ds = tl.exp2(s * unit - lse[:, None]) * (dp - delta[:, None]) * slope
            dq = dot(narrow(ds, k.dtype), k, dq)
    store_head(DQ + q_head, query, length, HEADS, DIM, dq * SCALE)


@triton.jit(do_not_specialize=["length", "window"])
def attention_key_value_gradients(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, ENDS: tl.tensor, LSE: tl.tensor, DOUT: tl.tensor, DELTA: tl.tensor,
    DK: tl.tensor, DV: tl.tensor, length: int, window: int, SCALE: tl.constexpr,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, SOFTCAP: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    GROUP: tl.constexpr = HEADS // KV_HEADS
    group, row = tl.program_id(0) % KV_HEADS, tl.program_id(0) // KV_HEADS
    key = tl.program_id(1) * KEYS + tl.arange(0, KEYS)
    tokens = row.to(tl.int64) * length
    kv_head = (tokens * KV_HEADS + group) * DIM
    # A key is seen by the queries from itself up to past_query: some keys by [begin, end), all by [clear, edge).
    last = tl.minimum(key, length - 1)
    past_query = tl.minimum(tl.load(ENDS + tokens + last), last + window)
    begin, end = tl.min(key) // QUERIES * QUERIES, tl.cdiv(tl.max(past_query), QUERIES) * QUERIES
    clear = tl.cdiv(tl.max(last) + 1, QUERIES) * QUERIES
    edge = tl.maximum(tl.min(past_query) // QUERIES * QUERIES, clear)

    k = load_head(K + kv_head, key, length, KV_HEADS, DIM, True)
    v = load_head(V + kv_head, key, length, KV_HEADS, DIM, True)
    dk, dv = tl.zeros(k.shape, tl.float32), tl.zeros(k.shape, tl.float32)
    for MASKED in tl.static_range(2):
        start, stop, gap = walk(begin, clear, edge, end, MASKED)
        for step in range(start // QUERIES * GROUP, stop // QUERIES * GROUP):  # one loop, so one pipeline
            first, head = step // GROUP * QUERIES, group * GROUP + step % GROUP
            query = tl.multiple_of(tl.where(first < clear, first, first + gap), QUERIES) + tl.arange(0, QUERIES)
            q = load_head(Q + (tokens * HEADS + head) * DIM, query, length, HEADS, DIM, MASKED)
            dout = load_head(DOUT + (tokens * HEADS + head) * DIM, query, length, HEADS, DIM, MASKED)
            statistic = (row.to(tl.int64) * HEADS + head) * padded(length) + query
            s, unit, slope = scores(k, q, SCALE, SOFTCAP)
            dp = dot(v, tl.trans(dout))
            p = tl.exp2(s * unit - tl.load(LSE + statistic)[None, :])
            ds = p * (dp - tl.load(DELTA + statistic)[None, :]) * slope
            if MASKED:
                visible = (query[None, :] >= key[:, None]) & (query[None, :] < past_query[:, None])
                p, ds = tl.where(visible, p, 0.0), tl.where(visible, ds, 0.0)
            dv = dot(narrow(p, q.dtype), dout, dv)
            dk = dot(narrow(ds, q.dtype), q, dk)
    store_head(DK + kv_head, key, length, KV_HEADS, DIM, dk * SCALE)
    store_head(DV + kv_head, key, length, KV_HEADS, DIM, dv)
