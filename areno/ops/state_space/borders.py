"""The states at chunk borders. One program walks the sequence for a block of one state.

Forwards, with (k, v) = (B, x), it writes the state that enters each chunk. In reverse, with (C, dy), it writes the
gradient of the state that leaves each chunk, in the same place. It meets the two there, and their inner product is the
share of the loss that crosses the whole chunk.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from areno.ops.backend import ceil_div
from areno.ops.device import dot, narrow
from areno.ops.state_space.decay import Decay
from areno.ops.state_space.tiles import border_decays, load_decay, load_tile, store_tile
from areno.ops.state_space.tiling import Blocks


@triton.jit(do_not_specialize=["length", "span"])
def _borders_kernel(
    k: tl.tensor, v: tl.tensor, decay: tl.tensor, documents: tl.tensor,
    initial: tl.tensor, states: tl.tensor, crossing: tl.tensor, length: int, span: int,
    H: tl.constexpr, G: tl.constexpr, P: tl.constexpr, N: tl.constexpr,
    K_STRIDE: tl.constexpr, V_STRIDE: tl.constexpr, REVERSE: tl.constexpr,
    CHUNK: tl.constexpr, TILE: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_N: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    TILES: tl.constexpr = CHUNK // TILE
    ACROSS: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    PIECES: tl.constexpr = (P + BLOCK_P - 1) // BLOCK_P * ACROSS
    sequence, piece = (tl.program_id(0) // PIECES).to(tl.int64), tl.program_id(0) % PIECES
    batch, head = sequence // H, sequence % H
    t = tl.arange(0, TILE)
    p, n = piece // ACROSS * BLOCK_P + tl.arange(0, BLOCK_P), piece % ACROSS * BLOCK_N + tl.arange(0, BLOCK_N)
    chunks = tl.cdiv(length, CHUNK)
    k += head // (H // G) * N
    v += head * P
    decay += sequence * chunks * (2 * CHUNK)
    if documents is not None:
        documents += batch * chunks * CHUNK

    state = tl.zeros((BLOCK_N, BLOCK_P), tl.float32)
    if initial is not None:
        state = tl.trans(load_tile(initial + sequence * P * N, p, P, N, n, N)).to(tl.float32)
    slots = tl.cdiv(chunks, span)
    states += (batch * slots * H + head) * (N * P)

    for step in tl.range((slots - 1) * span * TILES + 1, num_stages=STAGES):  # nobody reads beyond the last slot
        start = (chunks * TILES - 1 - step if REVERSE else step) * TILE
        chunk, row = start // CHUNK, batch * length + start
        keys = load_tile(k + row * K_STRIDE, t, length - start, K_STRIDE, n, N)
        values = load_tile(v + row * V_STRIDE, t, length - start, V_STRIDE, p, P)
        delta, level, document = load_decay(decay, documents, start, TILE)
        since, until, through = border_decays(decay, documents, level, document, chunk * CHUNK, CHUNK, CHUNK)
        write = since if REVERSE else until * delta

        at_border = step % TILES == 0
        slot = states + (chunk if REVERSE else chunk // span).to(tl.int64) * (H * N * P)
        if REVERSE:  # outside the branch, where Triton can fetch it ahead
            entering = load_tile(slot, n, tl.where(at_border, N, 0), P, p, P)
        if at_border:
            if REVERSE:
                share = through * tl.sum(entering.to(tl.float32) * state)
                tl.store(crossing + (sequence * chunks + chunk) * PIECES + piece, share)
            if chunk % span == 0:
                store_tile(slot, n, N, P, p, P, state)
            state *= through
        state = dot(tl.trans(keys), narrow(values.to(tl.float32) * write[:, None], keys.dtype), state)


def _walk(
    k: Tensor, v: Tensor, decay: Decay, initial: Tensor | None, states: Tensor, span: int, blocks: Blocks, reverse: bool
) -> Tensor:
    b, length, h, p = v.shape
    g, n = k.shape[2:]
    pieces = ceil_div(p, blocks.block_p) * ceil_div(n, blocks.block_n)
    crossing = v.new_empty(b, h, states.shape[1], pieces, dtype=torch.float32) if reverse else None
    _borders_kernel[(b * h * pieces,)](
        k, v, *decay, initial, states, crossing, length, span, h, g, p, n, k.stride(1), v.stride(1), reverse, *blocks
    )
    return states if crossing is None else crossing


def entering_states(
    B: Tensor, x: Tensor, decay: Decay, initial: Tensor | None, blocks: Blocks, span: int = 1
) -> Tensor:
    """The state that enters every `span`th chunk, transposed: [b, chunks / span, h, n, p]."""
    b, length, h, p = x.shape
    states = x.new_empty(b, ceil_div(length, blocks.chunk * span), h, B.shape[3], p)
    return _walk(B, x, decay, initial, states, span, blocks, reverse=False)


def swap_for_gradients(
    states: Tensor, C: Tensor, dy: Tensor, decay: Decay, d_final: Tensor | None, blocks: Blocks
) -> Tensor:
    """Overwrite `states` with the gradients of the leaving states. Returns the crossing shares, [b, h, chunks, *]."""
    return _walk(C, dy, decay, d_final, states, 1, blocks, reverse=True)
