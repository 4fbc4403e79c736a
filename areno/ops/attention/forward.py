"""out = softmax(q kᵀ) v over the keys from each query's first (its document's start, or its window's) to itself.

A program takes a tile of queries of one head and keeps a running softmax. It visits only the tiles of keys that its
queries see, so a packed row costs the sum of its documents' squared lengths. Only tiles on a border are masked.
"""

import triton
import triton.language as tl

from areno.ops.attention import trees
from areno.ops.attention.tiles import padded, scores, visible_keys, whole_head
from areno.ops.device import LOG2_E, dot, narrow
from areno.ops.heads import load_head, store_head
from areno.ops.launch import Relaunched


@Relaunched
@triton.jit(do_not_specialize=["length", "window"])
def attention_forward(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, STARTS: tl.tensor, SINKS: tl.tensor, OUT: tl.tensor, LSE: tl.tensor,
    TREE: tl.tuple, length: int, window: int, SCALE: tl.constexpr,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, V_DIM: tl.constexpr, SOFTCAP: tl.constexpr,
    COLUMNS: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """LSE is [batch, heads, length padded to whole tiles], in base 2. A program gives COLUMNS of the output."""
    head, row, tiles = tl.program_id(0) % HEADS, tl.program_id(0) // HEADS, tl.num_programs(1)
    group, start = head // (HEADS // KV_HEADS), tl.program_id(2) * COLUMNS
    own = (tiles - 1 - tl.program_id(1)) * QUERIES  # the longest programs start first
    query = own + tl.arange(0, QUERIES)
    first_key, begin, clear, edge, end = visible_keys(STARTS + row.to(tl.int64) * length, query, length, window, KEYS)
    if TREE is not None:
        LIST, count = trees.list_of(TREE, own // QUERIES, length, KEYS)
        begin, end = 0, count * KEYS

    q = whole_head(Q, row, head, own, length, HEADS, DIM, QUERIES)
    out = tl.zeros((QUERIES, COLUMNS), tl.float32)
    top, total = tl.full((QUERIES,), -1e30, tl.float32), tl.zeros((QUERIES,), tl.float32)
    if SINKS is not None:  # one more key, with a learnt score and no value
        top, total = total + tl.load(SINKS + head).to(tl.float32) * LOG2_E, total + 1
    tl.assume(begin < end)  # with a path around the loop, ptxas would run the products of wide heads one at a time
    for step in range(begin, end, KEYS):
        first = step
        if TREE is not None:
            first, is_border = trees.visit(LIST, step // KEYS)
        k = whole_head(K, row, group, first, length, KV_HEADS, DIM, KEYS)
        s, unit, _ = scores(dot(q, tl.trans(k)), SCALE, SOFTCAP)
        if TREE is not None:
            if is_border:
                s = trees.masked(TREE, s, query, first + tl.arange(0, KEYS), length, window, 0)
        elif (first < clear) | (first >= edge):
            key = first + tl.arange(0, KEYS)[None, :]
            s = tl.where((key >= first_key[:, None]) & (key <= query[:, None]), s, -float("inf"))
        new_top = tl.maximum(top, tl.max(s, 1) * unit)
        p, decay = tl.exp2(s * unit - new_top[:, None]), tl.exp2(top - new_top)
        v = load_head(V, (row, group, first, start), length, KV_HEADS * V_DIM, V_DIM, KEYS, COLUMNS)
        out = dot(narrow(p, v.dtype), v, out * decay[:, None])
        top, total = new_top, total * decay + tl.sum(p, 1)
    store_head(OUT, (row, head, own, start), length, HEADS * V_DIM, V_DIM, out / total[:, None])
    tl.store(LSE + tl.program_id(0).to(tl.int64) * padded(length) + query, top + tl.log2(total), start + 0 * query == 0)
