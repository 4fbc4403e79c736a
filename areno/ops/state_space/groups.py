"""The gradients of C and B, each summed over the heads of its group on chip.

    dC_i = Σ_heads decay(chunk start → i) dy_i S     + Σ_(j <= i) d_scores[j, i] B_j       S enters i's chunk
    dB_j = Σ_heads decay(j → chunk end) Δ_j x_j dS   + Σ_(i >= j) d_scores[j, i] C_i       dS leaves j's chunk

One is the other in reverse, so one kernel serves both. A program takes a tile of tokens and goes through the heads.
For each head it also stores the first term's inner product with C_i, which is the share of the pairs that reach token
i from earlier chunks. In reverse it stores that with B_j, without the factor Δ_j, for the pairs that leave the chunk.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from areno.ops.backend import ceil_div
from areno.ops.device import dot, narrow
from areno.ops.launch import Relaunched
from areno.ops.state_space.decay import Decay
from areno.ops.state_space.tiles import border_decays, load_tile, load_twins, store_tile
from areno.ops.state_space.tiling import Blocks, group_splits


@Relaunched
@triton.jit(do_not_specialize=["length", "heads"])
def _group_kernel(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, decay: tl.tensor, documents: tl.tensor,
    states: tl.tensor, d_scores: tl.tensor, dq: tl.tensor, shares: tl.tensor,
    length: int, heads: int, dq_stride: int,
    H: tl.constexpr, G: tl.constexpr, P: tl.constexpr, N: tl.constexpr, PARTS: tl.constexpr,
    Q_STRIDE: tl.constexpr, K_STRIDE: tl.constexpr, V_STRIDE: tl.constexpr, REVERSE: tl.constexpr,
    CHUNK: tl.constexpr, TILE: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_N: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    tiles, chunks = tl.cdiv(length, TILE), tl.cdiv(length, CHUNK)
    batch, start = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles * TILE
    group, split = tl.program_id(1), tl.program_id(2)
    chunk, offset = start // CHUNK, tl.multiple_of(start % CHUNK, TILE)
    block, row, left = batch * chunks + chunk, batch * length + chunk * CHUNK, length - chunk * CHUNK
    t, n = offset + tl.arange(0, TILE), tl.arange(0, BLOCK_N)
    if documents is not None:
        documents += block * (2 * CHUNK)

    total = tl.zeros((TILE, BLOCK_N), tl.float32)
    d_scores += (block * G + group) * (PARTS * CHUNK * CHUNK)
    begin, end = (offset, tl.minimum(left, CHUNK)) if REVERSE else (0, offset + 1)
    for first in tl.range(begin, tl.where(split == 0, end, 0), TILE, num_stages=1):
        others = first // TILE * TILE + tl.arange(0, TILE)  # the rounding shows Triton that the loads are aligned
        j, i = (t, others) if REVERSE else (others, t)
        keys = load_tile(k + row * K_STRIDE + group * N, others, left, K_STRIDE, n, N)
        weights = tl.zeros((TILE, TILE), tl.float32)
        for part in tl.static_range(PARTS):
            weights += tl.load(d_scores + part * (CHUNK * CHUNK) + (j[:, None] * CHUNK + i[None, :])).to(tl.float32)
        weights = narrow(weights, keys.dtype)
        total = dot(weights if REVERSE else tl.trans(weights), keys, total)

    queries = load_tile(q + row * Q_STRIDE + group * N, t, left, Q_STRIDE, n, N)
    for member in tl.range(split * heads, tl.minimum((split + 1) * heads, H // G), num_stages=STAGES):
        head = group * (H // G) + member
        product = tl.zeros((TILE, BLOCK_N), tl.float32)
        for first in range(0, P, BLOCK_P):
            p = first + tl.arange(0, BLOCK_P)
            values = load_tile(v + row * V_STRIDE + head * P, t, left, V_STRIDE, p, P)
            state = load_tile(states + (block * H + head) * (N * P), n, N, P, p, P)
            product = dot(values, tl.trans(state), product)
        place = ((batch * H + head) * chunks + chunk) * CHUNK
        delta, level = load_twins(decay + 2 * place, offset, TILE)
        since, until, _ = border_decays(decay + 2 * place, documents, level, offset, 0, CHUNK, CHUNK)
        weight = until if REVERSE else since
        tl.store(shares + place + t, weight * tl.sum(product * queries.to(tl.float32), 1))
        total += product * (weight * delta if REVERSE else weight)[:, None]

    rows = (tl.num_programs(0) // tiles).to(tl.int64) * length
    store_tile(dq + (split * rows + row) * dq_stride + group * N, t, left, dq_stride, n, N, total)


def group_gradient(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    decay: Decay,
    states: Tensor,
    d_scores: Tensor,
    blocks: Blocks,
    *,
    reverse: bool,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the gradient of q, [b, l, g, n], and the shares, [b, h, padded length].

    (q, k, v) is (C, B, dy), or (B, C, x) in reverse.
    """
    b, length, h, p = v.shape
    g, n = q.shape[2:]
    heads = ceil_div(h // g, group_splits(q, blocks))
    splits = ceil_div(h // g, heads)
    out = q.new_empty(b, length, g, n) if out is None else out
    dq = out if splits == 1 else q.new_empty(splits, b, length, g, n)
    shares = decay.tokens.new_empty(decay.tokens.shape[:3])
    _group_kernel[b * ceil_div(length, blocks.tile), g, splits](
        q, k, v, *decay, states, d_scores, dq, shares, length, heads, dq.stride(-3),
        h, g, p, n, d_scores.shape[3], q.stride(1), k.stride(1), v.stride(1), reverse, *blocks,
        num_warps=8 if n > 128 else 4,
    )  # fmt: skip
    return out if splits == 1 else torch.sum(dq, 0, out=out), shares
