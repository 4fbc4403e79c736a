"""The scan, with the state kept on chip. One program walks the whole sequence for one head (or a slice of its p).

    out_i = Σ_j decay(j → i) (q_i · k_j) v_j Δ + D v_i

Forwards, with (q, k, v) = (C, B, x), the sum is over j <= i, Δ is Δ_j, and this is y. In reverse, with (B, C, dy), the
sum is over j >= i, Δ is Δ_i, and this is dx; the state is then the gradient of the state. Pairs inside a tile are
multiplied out as in attention; all others go through the state.
"""

import triton
import triton.language as tl
from torch import Tensor

from areno.ops.device import dot, narrow
from areno.ops.state_space.decay import Decay
from areno.ops.state_space.tiles import Tiling, border_decays, load_tile, store_tile


@triton.jit(do_not_specialize=["length"])
def _scan_kernel(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, deltas: tl.tensor, levels: tl.tensor, documents: tl.tensor,
    D: tl.tensor, initial: tl.tensor, out: tl.tensor, final: tl.tensor, length: int,
    H: tl.constexpr, G: tl.constexpr, P: tl.constexpr, N: tl.constexpr,
    Q_STRIDE: tl.constexpr, K_STRIDE: tl.constexpr, V_STRIDE: tl.constexpr, OUT_STRIDE: tl.constexpr,
    REVERSE: tl.constexpr,
    CHUNK: tl.constexpr, TILE: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_N: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    sequence = tl.program_id(0).to(tl.int64)
    batch, head = sequence // H, sequence % H
    t, n = tl.arange(0, TILE), tl.arange(0, BLOCK_N)
    p = tl.program_id(1) * BLOCK_P + tl.arange(0, BLOCK_P)
    padded = tl.cdiv(length, CHUNK) * CHUNK
    q += head // (H // G) * N
    k += head // (H // G) * N
    v += head * P
    out += head * P
    deltas += sequence * padded
    levels += sequence * padded
    if documents is not None:
        documents += batch * padded
    dtype: tl.constexpr = v.dtype.element_ty

    skip = 0.0 if D is None else tl.load(D + head).to(tl.float32)
    state = tl.zeros((BLOCK_P, BLOCK_N), tl.float32)
    if initial is not None:
        state = load_tile(initial + sequence * P * N, p, P, N, n, N).to(tl.float32)

    tiles = tl.cdiv(length, TILE)
    for step in tl.range(tiles, num_stages=STAGES):
        start = (tiles - 1 - step if REVERSE else step) * TILE
        row, left = batch * length + start, length - start
        queries = load_tile(q + row * Q_STRIDE, t, left, Q_STRIDE, n, N)
        keys = load_tile(k + row * K_STRIDE, t, left, K_STRIDE, n, N)
        values = load_tile(v + row * V_STRIDE, t, left, V_STRIDE, p, P)
        delta, level = tl.load(deltas + start + t), tl.load(levels + start + t)
        since, until, through = border_decays(levels, documents, start + t, start, TILE, CHUNK)

        if REVERSE:
            read, write = until, since
            linked, gap = t[:, None] <= t[None, :], level[None, :] - level[:, None]
        else:
            read, write = since, until * delta
            linked, gap = t[:, None] >= t[None, :], level[:, None] - level[None, :]
        if documents is not None:
            document = tl.load(documents + start + t)
            linked &= document[:, None] == document[None, :]
        weights = dot(queries, tl.trans(keys)) * tl.exp2(tl.where(linked, gap, -float("inf")))
        if not REVERSE:
            weights *= delta[None, :]

        result = dot(queries, tl.trans(narrow(state, dtype))) * read[:, None]
        result = dot(narrow(weights, dtype), values, result)
        if REVERSE:
            result *= delta[:, None]
        store_tile(out + row * OUT_STRIDE, t, left, OUT_STRIDE, p, P, result + skip * values.to(tl.float32))
        state = dot(tl.trans(narrow(values.to(tl.float32) * write[:, None], dtype)), keys, state * through)

    if final is not None:
        store_tile(final + sequence * P * N, p, P, N, n, N, state)


def scan(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    decay: Decay,
    D: Tensor | None,
    initial: Tensor | None,
    final: Tensor | None,
    sizes: Tiling,
    *,
    reverse: bool,
    out: Tensor | None = None,
) -> Tensor:
    """q, k [b, l, g, n] and v [b, l, h, p] give [b, l, h, p]. The last state is written to `final` [b, h, p, n]."""
    b, length, h, p = v.shape
    g, n = k.shape[2:]
    out = v.new_empty(b, length, h, p) if out is None else out
    _scan_kernel[b * h, -(-p // sizes.block_p)](
        q, k, v, *decay, D, initial, out, final, length,
        h, g, p, n, q.stride(1), k.stride(1), v.stride(1), out.stride(1), reverse, *sizes,
    )  # fmt: skip
    return out
