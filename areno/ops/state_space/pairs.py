"""The backward pass of the pairs of tokens j <= i inside a chunk. Such a pair's share of the loss is

    (dy_i · x_j) decay(j → i) Δ_j (C_i · B_j)

A program takes one tile of j and one of i, and goes through the heads of a group. C · B and the mask are the same for
all of them, and the gradient of C · B is summed over them on chip. Per head it writes only the shares' sums along
each side, from which the gradients of the decay and of Δ follow.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from areno.ops.backend import ceil_div
from areno.ops.device import dot, store
from areno.ops.launch import Relaunched
from areno.ops.state_space.decay import Decay
from areno.ops.state_space.tiles import load_tile, load_twins
from areno.ops.state_space.tiling import Blocks, register_limit


@Relaunched
@triton.jit(do_not_specialize=["length"])
def _pairs_kernel(
    x: tl.tensor, dy: tl.tensor, B: tl.tensor, C: tl.tensor,
    decay: tl.tensor, documents: tl.tensor,
    d_scores: tl.tensor, sums: tl.tensor, length: int, HEADS: tl.constexpr,
    H: tl.constexpr, G: tl.constexpr, P: tl.constexpr, N: tl.constexpr,
    X_STRIDE: tl.constexpr, DY_STRIDE: tl.constexpr, B_STRIDE: tl.constexpr, C_STRIDE: tl.constexpr,
    CHUNK: tl.constexpr, TILE: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_N: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    TILES: tl.constexpr = CHUNK // TILE
    PAIRS: tl.constexpr = TILES * (TILES + 1) // 2
    chunks = tl.cdiv(length, CHUNK)
    block, group, split = (tl.program_id(0) // PAIRS).to(tl.int64), tl.program_id(1), tl.program_id(2)
    batch, chunk = block // chunks, (block % chunks).to(tl.int32)
    earlier, later = tl.program_id(0) % PAIRS, 0
    while earlier > later:  # turns the program's number into a pair of tiles with earlier <= later
        later += 1
        earlier -= later
    t = tl.arange(0, TILE)
    j, i = earlier * TILE + t, later * TILE + t
    row, left = batch * length + chunk * CHUNK, length - chunk * CHUNK
    if earlier * TILE >= left:
        return

    scores = tl.zeros((TILE, TILE), tl.float32)
    for first in range(0, N, BLOCK_N):
        n = first + tl.arange(0, BLOCK_N)
        keys = load_tile(B + row * B_STRIDE + group * N, j, left, B_STRIDE, n, N)
        scores = dot(keys, tl.trans(load_tile(C + row * C_STRIDE + group * N, i, left, C_STRIDE, n, N)), scores)
    linked = j[:, None] <= i[None, :]
    if documents is not None:
        linked &= i[None, :] < tl.load(documents + 2 * (block * CHUNK + j) + 1)[:, None]
    # A token's pair with itself does not decay. Left in the sums, it would drown the others under a strong decay.
    itself = j[:, None] == i[None, :]
    own_score = tl.sum(tl.where(itself, scores, 0.0), 1)
    scores = tl.where(linked & ~itself, scores, 0.0)

    total = tl.zeros((TILE, TILE), tl.float32)
    for member in tl.range(split * HEADS, tl.minimum((split + 1) * HEADS, H // G), num_stages=STAGES):
        head = group * (H // G) + member
        products = tl.zeros((TILE, TILE), tl.float32)
        for first in range(0, P, BLOCK_P):
            p = first + tl.arange(0, BLOCK_P)
            inputs = load_tile(x + row * X_STRIDE + head * P, j, left, X_STRIDE, p, P)
            upstream = load_tile(dy + row * DY_STRIDE + head * P, i, left, DY_STRIDE, p, P)
            products = dot(inputs, tl.trans(upstream), products)
        place = (batch * H + head) * chunks + chunk
        delta, level_j = load_twins(decay + place * (2 * CHUNK), earlier * TILE, TILE)
        _, level_i = load_twins(decay + place * (2 * CHUNK), later * TILE, TILE)
        products *= tl.exp2(-tl.abs(level_i[None, :] - level_j[:, None]))  # only masked pairs have a positive gap
        total += products * delta[:, None]
        shares = products * scores
        slots = sums + place * ((TILES + 3) * CHUNK)
        tl.store(slots + earlier * CHUNK + i, tl.sum(shares * delta[:, None], 0))
        tl.store(slots + (later + 1) * CHUNK + j, tl.sum(shares, 1))
        if earlier == later:
            own = tl.sum(tl.where(itself, products, 0.0), 1)
            tl.store(slots + (TILES + 1) * CHUNK + j, own * own_score)
            tl.store(slots + (TILES + 2) * CHUNK + j, own)

    d_scores += ((block * G + group) * tl.num_programs(2) + split) * (CHUNK * CHUNK)
    store(d_scores + j[:, None] * CHUNK + i[None, :], tl.where(linked, total, 0.0))


def pair_gradients(x: Tensor, dy: Tensor, B: Tensor, C: Tensor, decay: Decay, blocks: Blocks) -> tuple[Tensor, Tensor]:
    """Returns the gradient of B_j · C_i, and the sums of the shares.

    The gradient is [b, chunks, g, splits, j, i], where each split covers some of a group's heads. Its tiles below the
    diagonal are left unwritten. The sums are [b, h, chunks, tiles + 3, chunk]. For a token in tile k, the slots hold:

        0 to k            its shares with the earlier tokens of each tile
        k + 1 to tiles    its shares with the later tokens of each tile, without the factor of its own Δ
        tiles + 1         its share with itself, also without its Δ
        tiles + 2         dy · x, for the gradient of D
    """
    b, length, h, p = x.shape
    g, n = B.shape[2:]
    chunks, tiles = ceil_div(length, blocks.chunk), blocks.chunk // blocks.tile
    splits = min(ceil_div(h // g, 40), 4)  # shorter programs leave less of the GPU idle at the end
    d_scores = x.new_empty(b, chunks, g, splits, blocks.chunk, blocks.chunk)
    sums = x.new_empty(b, h, chunks, tiles + 3, blocks.chunk, dtype=torch.float32)
    _pairs_kernel[b * chunks * tiles * (tiles + 1) // 2, g, splits](
        x, dy, B, C, *decay, d_scores, sums, length, ceil_div(h // g, splits),
        h, g, p, n, x.stride(1), dy.stride(1), B.stride(1), C.stride(1), *blocks,
        **register_limit(),
    )  # fmt: skip
    return d_scores, sums
