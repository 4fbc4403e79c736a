"""ds = p (dout vᵀ - delta) with delta = Σ dout · out; then dq = ds k, dk = dsᵀ q and dv = pᵀ dout.

Two kernels rebuild p from the saved log-sum: one owns a tile of queries, the other a tile of keys with all the query
heads that share them. That is two products more than one kernel with atomic adds, and repeats bit for bit.
"""

import triton
import triton.language as tl

from areno.ops.attention import trees
from areno.ops.attention.tiles import padded, scores, visible_keys, whole_head
from areno.ops.device import dot, narrow
from areno.ops.heads import store_head
from areno.ops.launch import Relaunched


@Relaunched
@triton.jit(do_not_specialize=["length", "window"])
def attention_query_gradient(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, STARTS: tl.tensor, OUT: tl.tensor, LSE: tl.tensor, DOUT: tl.tensor,
    DELTA: tl.tensor, DQ: tl.tensor, TREE: tl.tuple, length: int, window: int, SCALE: tl.constexpr,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, V_DIM: tl.constexpr, SOFTCAP: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """Also writes DELTA, laid out like LSE, for the other kernel."""
    head, row, tiles = tl.program_id(0) % HEADS, tl.program_id(0) // HEADS, tl.num_programs(1)
    group, own = head // (HEADS // KV_HEADS), (tiles - 1 - tl.program_id(1)) * QUERIES
    query = own + tl.arange(0, QUERIES)
    first_key, begin, clear, edge, end = visible_keys(STARTS + row.to(tl.int64) * length, query, length, window, KEYS)
    if TREE is not None:
        LIST, count = trees.list_of(TREE, own // QUERIES, length, KEYS)
        begin, end = 0, count * KEYS

    q = whole_head(Q, row, head, own, length, HEADS, DIM, QUERIES)
    dout = whole_head(DOUT, row, head, own, length, HEADS, V_DIM, QUERIES)
    out = whole_head(OUT, row, head, own, length, HEADS, V_DIM, QUERIES)
    delta = tl.sum(dout.to(tl.float32) * out.to(tl.float32), 1)
    statistic = tl.program_id(0).to(tl.int64) * padded(length) + query
    tl.store(DELTA + statistic, delta)
    lse = tl.load(LSE + statistic)
    dq = tl.zeros(q.shape, tl.float32)
    for step in range(begin, end, KEYS):
        first = step
        if TREE is not None:
            first, is_border = trees.visit(LIST, step // KEYS)
        k = whole_head(K, row, group, first, length, KV_HEADS, DIM, KEYS)
        v = whole_head(V, row, group, first, length, KV_HEADS, V_DIM, KEYS)
        s, unit, slope = scores(dot(q, tl.trans(k)), SCALE, SOFTCAP)
        dp = dot(dout, tl.trans(v))
        if TREE is not None:
            if is_border:
                s = trees.masked(TREE, s, query, first + tl.arange(0, KEYS), length, window, 0)
        elif (first < clear) | (first >= edge):
            key = first + tl.arange(0, KEYS)[None, :]
            s = tl.where((key >= first_key[:, None]) & (key <= query[:, None]), s, -float("inf"))
        ds = tl.exp2(s * unit - lse[:, None]) * (dp - delta[:, None]) * slope
        dq = dot(narrow(ds, k.dtype), k, dq)
    store_head(DQ, (row, head, own, 0), length, HEADS * DIM, DIM, dq * SCALE)


@Relaunched
@triton.jit(do_not_specialize=["length", "window"])
def attention_key_value_gradients(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, ENDS: tl.tensor, LSE: tl.tensor, DOUT: tl.tensor, DELTA: tl.tensor,
    DK: tl.tensor, DV: tl.tensor, TREE: tl.tuple, length: int, window: int, SCALE: tl.constexpr,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, V_DIM: tl.constexpr, SOFTCAP: tl.constexpr,
    GROUPS: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """The query heads form GROUPS, a multiple of KV_HEADS. DK and DV have a head for each, for the caller to add up."""
    GROUP: tl.constexpr = HEADS // GROUPS
    group, row, own = tl.program_id(0) % GROUPS, tl.program_id(0) // GROUPS, tl.program_id(1) * KEYS
    key = own + tl.arange(0, KEYS)
    # A key is seen by the queries from itself up to past_query: some keys by [begin, end), all by [clear, edge).
    last = tl.minimum(key, length - 1)
    past_query = tl.minimum(tl.load(ENDS + row.to(tl.int64) * length + last), last + window)
    begin, end = own // QUERIES * QUERIES, tl.cdiv(tl.max(past_query), QUERIES) * QUERIES
    clear, edge = tl.cdiv(tl.max(last) + 1, QUERIES) * QUERIES, tl.min(past_query) // QUERIES * QUERIES
    if TREE is not None:
        LIST, count = trees.list_of(TREE, own // KEYS, length, QUERIES)
        begin, end = 0, count * QUERIES

    k = whole_head(K, row, group // (GROUPS // KV_HEADS), own, length, KV_HEADS, DIM, KEYS)
    v = whole_head(V, row, group // (GROUPS // KV_HEADS), own, length, KV_HEADS, V_DIM, KEYS)
    dk, dv = tl.zeros(k.shape, tl.float32), tl.zeros(v.shape, tl.float32)
    for step in range(begin // QUERIES * GROUP, end // QUERIES * GROUP):  # one loop, so one pipeline
        first, head = step // GROUP * QUERIES, group * GROUP + step % GROUP
        if TREE is not None:
            first, is_border = trees.visit(LIST, step // GROUP)
        query = first + tl.arange(0, QUERIES)
        q = whole_head(Q, row, head, first, length, HEADS, DIM, QUERIES)
        dout = whole_head(DOUT, row, head, first, length, HEADS, V_DIM, QUERIES)
        statistic = (row.to(tl.int64) * HEADS + head) * padded(length) + query
        s, unit, slope = scores(dot(k, tl.trans(q)), SCALE, SOFTCAP)
        dp = dot(v, tl.trans(dout))
        if TREE is not None:
            if is_border:
                s = trees.masked(TREE, s, query, key, length, window, 1)
        elif (first < clear) | (first >= edge):
            s = tl.where((query[None, :] >= key[:, None]) & (query[None, :] < past_query[:, None]), s, -float("inf"))
        p = tl.exp2(s * unit - tl.load(LSE + statistic)[None, :])
        ds = p * (dp - tl.load(DELTA + statistic)[None, :]) * slope
        dv = dot(narrow(p, q.dtype), dout, dv)
        dk = dot(narrow(ds, q.dtype), q, dk)
    store_head(DK, (row, group, own, 0), length, GROUPS * DIM, DIM, dk * SCALE)
    store_head(DV, (row, group, own, 0), length, GROUPS * V_DIM, V_DIM, dv)
