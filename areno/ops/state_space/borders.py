"""The state at every chunk border, for the backward pass. One program walks the sequence for a block of one state.

Forwards, with (k, v) = (B, x), it writes the state that enters each chunk. In reverse, with (C, dy), it writes the
gradient of the state that leaves each chunk, in the same place. It meets the two there, and their inner product is the
share of the loss that crosses the whole chunk.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from areno.ops.device import dot, narrow
from areno.ops.state_space.decay import Decay
from areno.ops.state_space.tiles import Tiling, border_decays, load_tile, store_tile


@triton.jit(do_not_specialize=["length"])
def _borders_kernel(
    k: tl.tensor, v: tl.tensor, deltas: tl.tensor, levels: tl.tensor, documents: tl.tensor,
    initial: tl.tensor, states: tl.tensor, crossing: tl.tensor, length: int,
    H: tl.constexpr, G: tl.constexpr, P: tl.constexpr, N: tl.constexpr,
    K_STRIDE: tl.constexpr, V_STRIDE: tl.constexpr, REVERSE: tl.constexpr,
    CHUNK: tl.constexpr, TILE: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_N: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    ACROSS: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    PIECES: tl.constexpr = (P + BLOCK_P - 1) // BLOCK_P * ACROSS
    sequence, piece = (tl.program_id(0) // PIECES).to(tl.int64), tl.program_id(0) % PIECES
    batch, head = sequence // H, sequence % H
    t = tl.arange(0, TILE)
    p, n = piece // ACROSS * BLOCK_P + tl.arange(0, BLOCK_P), piece % ACROSS * BLOCK_N + tl.arange(0, BLOCK_N)
    chunks = tl.cdiv(length, CHUNK)
    k += head // (H // G) * N
    v += head * P
    deltas += sequence * chunks * CHUNK
    levels += sequence * chunks * CHUNK
    if documents is not None:
        documents += batch * chunks * CHUNK

    state = tl.zeros((BLOCK_P, BLOCK_N), tl.float32)
    if initial is not None:
        state = load_tile(initial + sequence * P * N, p, P, N, n, N).to(tl.float32)

    # The walk ends at the first tile of the last chunk it meets: nobody reads the state beyond that one.
    tiles = chunks * (CHUNK // TILE)
    for step in tl.range(tiles - CHUNK // TILE + 1, num_stages=STAGES):
        start = (tiles - 1 - step if REVERSE else step) * TILE
        chunk, row = start // CHUNK, batch * length + start
        keys = load_tile(k + row * K_STRIDE, t, length - start, K_STRIDE, n, N)
        values = load_tile(v + row * V_STRIDE, t, length - start, V_STRIDE, p, P)
        since, until, through = border_decays(levels, documents, start + t, chunk * CHUNK, CHUNK, CHUNK)
        write = since if REVERSE else until * tl.load(deltas + start + t)

        if step % (CHUNK // TILE) == 0:
            slot = states + ((batch * chunks + chunk) * H + head) * (P * N)
            if REVERSE:
                entering = load_tile(slot, p, P, N, n, N).to(tl.float32)
                tl.store(crossing + (sequence * chunks + chunk) * PIECES + piece, through * tl.sum(entering * state))
            store_tile(slot, p, P, N, n, N, state)
            state *= through
        state = dot(tl.trans(narrow(values.to(tl.float32) * write[:, None], values.dtype)), keys, state)


def _walk(
    k: Tensor, v: Tensor, decay: Decay, initial: Tensor | None, states: Tensor, sizes: Tiling, reverse: bool
) -> Tensor:
    b, length, h, p = v.shape
    g, n = k.shape[2:]
    pieces = -(-p // sizes.block_p) * -(-n // sizes.block_n)
    crossing = v.new_empty(b, h, states.shape[1], pieces, dtype=torch.float32) if reverse else None
    _borders_kernel[(b * h * pieces,)](
        k, v, *decay, initial, states, crossing, length, h, g, p, n, k.stride(1), v.stride(1), reverse, *sizes
    )
    return states if crossing is None else crossing


def entering_states(B: Tensor, x: Tensor, decay: Decay, initial: Tensor | None, sizes: Tiling) -> Tensor:
    """The state that enters each chunk, [b, chunks, h, p, n], in x's dtype."""
    b, length, h, p = x.shape
    states = x.new_empty(b, -(-length // sizes.chunk), h, p, B.shape[3])
    return _walk(B, x, decay, initial, states, sizes, reverse=False)


def swap_for_gradients(
    states: Tensor, C: Tensor, dy: Tensor, decay: Decay, d_final: Tensor | None, sizes: Tiling
) -> Tensor:
    """Overwrite `states` with the gradients of the leaving states. Returns the crossing shares, [b, h, chunks, *]."""
    return _walk(C, dy, decay, d_final, states, sizes, reverse=True)
