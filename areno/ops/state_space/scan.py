"""The scan, with the state kept on chip. One program walks a sequence for one head, or for a slice of its p.

    out_i = Σ_j decay(j → i) (q_i · k_j) v_j Δ + D v_i

Forwards, with (q, k, v) = (C, B, x), the sum is over j <= i, Δ is Δ_j, and this is y. In reverse, with (B, C, dy), the
sum is over j >= i, Δ is Δ_i, and this is dx; the state is then the gradient of the state. Pairs inside a tile are
multiplied out as in attention; all others go through the state.

Where there are too few heads to fill the GPU, the walk is cut into segments that start from known states.

Tiles come through ordinary loads. Hopper's copy engine (TMA) makes this kernel faster, but building its descriptors
costs the host more time than they save the GPU.
"""

import triton
import triton.language as tl
from torch import Tensor

from areno.ops.backend import ceil_div
from areno.ops.device import dot, narrow
from areno.ops.launch import Relaunched
from areno.ops.state_space.decay import Decay
from areno.ops.state_space.tiles import (
    Segments,
    absorb,
    border_decays,
    load_tile,
    load_twins,
    starting_state,
    store_tile,
)
from areno.ops.state_space.tiling import Blocks


@Relaunched
@triton.jit(do_not_specialize=["length", "span"])
def _scan_kernel(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, decay: tl.tensor, documents: tl.tensor, D: tl.tensor,
    initial: tl.tensor, parts: tl.tensor, kept: tl.tensor, out: tl.tensor, final: tl.tensor, length: int, span: int,
    H: tl.constexpr, G: tl.constexpr, P: tl.constexpr, N: tl.constexpr, REVERSE: tl.constexpr,
    Q_STRIDE: tl.constexpr, K_STRIDE: tl.constexpr, V_STRIDE: tl.constexpr, OUT_STRIDE: tl.constexpr,
    CHUNK: tl.constexpr, TILE: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_N: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    sequence, segment, segments = tl.program_id(0).to(tl.int64), tl.program_id(2), tl.num_programs(2)
    batch, head, chunks = sequence // H, sequence % H, tl.cdiv(length, CHUNK)
    t, n = tl.arange(0, TILE), tl.arange(0, BLOCK_N)
    p = tl.program_id(1) * BLOCK_P + tl.arange(0, BLOCK_P)
    q += batch * length * Q_STRIDE + head // (H // G) * N
    k += batch * length * K_STRIDE + head // (H // G) * N
    v += batch * length * V_STRIDE + head * P
    out += batch * length * OUT_STRIDE + head * P
    decay += sequence * chunks * (2 * CHUNK)
    if documents is not None:
        documents += batch * chunks * (2 * CHUNK)
    dtype: tl.constexpr = v.dtype.element_ty
    skip = 0.0 if D is None else tl.load(D + head).to(tl.float32)
    state = starting_state(initial, parts, kept, sequence, segment, segments, n, p, N, P)

    origin = (chunks - (segment + 1) * span if REVERSE else segment * span) * CHUNK
    begin = tl.maximum(origin, 0)
    tiles = tl.cdiv(tl.minimum(origin + span * CHUNK, length) - begin, TILE)
    for step in tl.range(tiles, num_stages=STAGES):
        start = begin + (tiles - 1 - step if REVERSE else step) * TILE
        row, left = start.to(tl.int64), length - start
        queries = load_tile(q + row * Q_STRIDE, t, left, Q_STRIDE, n, N)
        keys = load_tile(k + row * K_STRIDE, t, left, K_STRIDE, n, N)
        values = load_tile(v + row * V_STRIDE, t, left, V_STRIDE, p, P)
        delta, level = load_twins(decay, start, TILE)
        since, until, through = border_decays(decay, documents, level, start, start, TILE, CHUNK)
        if REVERSE:
            read, write, linked, gap = until, since, t[None, :] >= t[:, None], level[None, :] - level[:, None]
        else:
            read, write, linked, gap = since, until * delta, t[None, :] <= t[:, None], level[:, None] - level[None, :]
        if documents is not None:
            begins, ends = load_twins(documents, start, TILE)
            place = start % CHUNK
            linked &= t[None, :] < (ends - place)[:, None] if REVERSE else t[None, :] >= (begins - place)[:, None]

        # In reverse the state is updated before the tile's output, and forwards after it. Each spills fewer registers.
        if REVERSE:
            carried = dot(queries, narrow(state, dtype)) * read[:, None]
            state = absorb(state * through, keys, values, write)
        weights = dot(queries, tl.trans(keys)) * tl.exp2(tl.where(linked, gap, -float("inf")))
        if REVERSE:
            result = dot(narrow(weights, dtype), values, carried) * delta[:, None]
        else:
            weights = narrow(weights * delta[None, :], dtype)
            result = dot(weights, values, dot(queries, narrow(state, dtype)) * read[:, None])
        store_tile(out + row * OUT_STRIDE, t, left, OUT_STRIDE, p, P, result + skip * values.to(tl.float32))
        if not REVERSE:
            state = absorb(state * through, keys, values, write)

    if final is not None:
        store_tile(final + sequence * (P * N), p, tl.where(segment == segments - 1, P, 0), N, n, N, tl.trans(state))


def scan(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    decay: Decay,
    D: Tensor | None,
    initial: Tensor | None,
    final: Tensor | None,
    segments: Segments,
    blocks: Blocks,
    *,
    reverse: bool,
    out: Tensor | None = None,
) -> Tensor:
    """q, k [b, l, g, n] and v [b, l, h, p] give [b, l, h, p]. The last state is written to `final` [b, h, p, n]."""
    (b, length, h, p), (g, n) = v.shape, k.shape[2:]
    chunks = ceil_div(length, blocks.chunk)
    span, parts, kept = segments
    out = v.new_empty(b, length, h, p) if out is None else out
    _scan_kernel[b * h, ceil_div(p, blocks.block_p), ceil_div(chunks, span)](
        q, k, v, *decay, D, initial, parts, kept, out, final, length, span,
        h, g, p, n, reverse, q.stride(1), k.stride(1), v.stride(1), out.stride(1), *blocks,
    )  # fmt: skip
    return out
