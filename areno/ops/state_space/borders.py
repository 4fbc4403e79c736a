"""The state at every chunk border, and its gradient. Both are stored transposed, as [n, p].

A program walks a sequence, or one segment of it, and carries one block of one head's state. The kernel has three uses:

1. `entering_states` walks forwards with (k, v) = (B, x), and stores the state that enters each chunk.
2. `swap_for_gradients` walks in reverse with (k, v) = (C, dy), and overwrites each of those states with the gradient of
   the state that leaves the chunk. Just before it does, it takes the inner product of the two. That is the share of
   the pairs of tokens that lie on either side of the chunk, which the decay's gradient needs.
3. `cut` prepares a walk that has too few heads to fill the GPU. All segments run side by side, each from a zero state,
   and store what they add to the state and how much of it they keep. A later walk can then start at any segment.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from areno.ops.backend import ceil_div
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
from areno.ops.state_space.tiling import Blocks, register_limit

_FEW_HEADS = 3
"""Cutting a walk costs one more pass over the sequence, which pays only if it gives at least this many segments."""


@Relaunched
@triton.jit(do_not_specialize=["length", "span"])
def _borders_kernel(
    k: tl.tensor, v: tl.tensor, decay: tl.tensor, documents: tl.tensor, initial: tl.tensor,
    parts: tl.tensor, kept: tl.tensor, states: tl.tensor, crossing: tl.tensor, half: tl.tensor,
    length: int, span: int,
    H: tl.constexpr, G: tl.constexpr, P: tl.constexpr, N: tl.constexpr,
    K_STRIDE: tl.constexpr, V_STRIDE: tl.constexpr, REVERSE: tl.constexpr,
    CHUNK: tl.constexpr, TILE: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_N: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """Given `states`, it fills them, and starts each segment from `parts` and `kept`. Otherwise it fills those two.

    `half` receives the state at the middle of the walk. `span` is the number of chunks in a segment.
    """
    TILES: tl.constexpr = CHUNK // TILE
    ACROSS: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    PIECES: tl.constexpr = (P + BLOCK_P - 1) // BLOCK_P * ACROSS
    sequence, piece = (tl.program_id(0) // PIECES).to(tl.int64), tl.program_id(0) % PIECES
    batch, head, segment, segments = sequence // H, sequence % H, tl.program_id(1), tl.num_programs(1)
    t, chunks = tl.arange(0, TILE), tl.cdiv(length, CHUNK)
    p, n = piece // ACROSS * BLOCK_P + tl.arange(0, BLOCK_P), piece % ACROSS * BLOCK_N + tl.arange(0, BLOCK_N)
    k += head // (H // G) * N
    v += head * P
    decay += sequence * chunks * (2 * CHUNK)
    if documents is not None:
        documents += batch * chunks * (2 * CHUNK)
    if states is None:
        state = starting_state(initial, None, None, sequence, segment, segments, n, p, N, P)
        stop = (segment + 1) * span * TILES
    else:
        state = starting_state(initial, parts, kept, sequence, segment, segments, n, p, N, P)
        # The last state to store is the one that enters the segment's last chunk, so the rest of that chunk is skipped.
        stop = (tl.minimum((segment + 1) * span, chunks) - 1) * TILES + 1

    through_all = 1.0
    for step in tl.range(segment * span * TILES, stop, num_stages=STAGES):
        start = (chunks * TILES - 1 - step if REVERSE else step) * TILE
        chunk, row = start // CHUNK, batch * length + start
        keys = load_tile(k + row * K_STRIDE, t, length - start, K_STRIDE, n, N)
        values = load_tile(v + row * V_STRIDE, t, length - start, V_STRIDE, p, P)
        delta, level = load_twins(decay, start, TILE)
        since, until, through = border_decays(decay, documents, level, start, chunk * CHUNK, CHUNK, CHUNK)

        if step % TILES == 0:
            slot = ((batch * chunks + chunk) * H + head) * (N * P)
            if crossing is not None:
                share = through * tl.sum(load_tile(states + slot, n, N, P, p, P).to(tl.float32) * state)
                tl.store(crossing + (sequence * chunks + chunk) * PIECES + piece, share)
            if states is not None:
                store_tile(states + slot, n, N, P, p, P, state)
            if half is not None:
                height = tl.where(step == tl.cdiv(chunks, 2) * TILES, N, 0)
                store_tile(half + sequence * (N * P), n, height, P, p, P, state)
            state *= through
            through_all *= through
        state = absorb(state, keys, values, since if REVERSE else until * delta)

    if states is None:
        store_tile(parts + (sequence * segments + segment) * (N * P), n, N, P, p, P, state)
        tl.store(kept + sequence * segments + segment, through_all, mask=piece == 0)


def cut(
    k: Tensor, v: Tensor, decay: Decay, initial: Tensor | None, count: int, blocks: Blocks, *, reverse: bool
) -> Segments:
    """Cuts a walk into at most `count` segments. It stays whole if `count` is too small to be worth a launch."""
    b, length, h, p = v.shape
    if count < _FEW_HEADS:
        return Segments(ceil_div(length, blocks.chunk))
    span = ceil_div(length, count * blocks.chunk)
    cuts = (length - 1) // (span * blocks.chunk)
    segments = Segments(span, v.new_empty(b, h, cuts, k.shape[3], p), v.new_empty(b, h, cuts, dtype=torch.float32))
    _walk(k, v, decay, initial, segments, blocks, reverse=reverse)
    return segments


def entering_states(
    B: Tensor, x: Tensor, decay: Decay, initial: Tensor | None, segments: Segments, blocks: Blocks
) -> Tensor:
    """The state that enters each chunk, [b, chunks, h, n, p]."""
    b, length, h, p = x.shape
    states = x.new_empty(b, ceil_div(length, blocks.chunk), h, B.shape[3], p)
    _walk(B, x, decay, initial, segments, blocks, reverse=False, states=states)
    return states


def swap_for_gradients(
    states: Tensor, C: Tensor, dy: Tensor, decay: Decay, d_final: Tensor | None, segments: Segments, blocks: Blocks
) -> tuple[Tensor, Segments]:
    """Overwrites `states` with the gradients of the leaving states.

    Returns the shares that cross each chunk, [b, h, chunks, blocks of a state], and the segments for the reverse scan.
    A walk that was not cut comes back as two halves. The state at its middle is at hand here anyway, and shorter
    programs leave less of the GPU idle at the end of the scan.
    """
    b, chunks, h, n, p = states.shape
    crossing = dy.new_empty(b, h, chunks, _pieces(p, n, blocks), dtype=torch.float32)
    half = dy.new_empty(b, h, 1, n, p) if segments.parts is None else None
    _walk(C, dy, decay, d_final, segments, blocks, reverse=True, states=states, crossing=crossing, half=half)
    return crossing, segments if half is None else Segments(ceil_div(chunks, 2), half)


def _pieces(p: int, n: int, blocks: Blocks) -> int:
    return ceil_div(p, blocks.block_p) * ceil_div(n, blocks.block_n)


def _walk(
    k: Tensor, v: Tensor, decay: Decay, initial: Tensor | None, segments: Segments, blocks: Blocks, *,
    reverse: bool, states: Tensor | None = None, crossing: Tensor | None = None, half: Tensor | None = None,
) -> None:  # fmt: skip
    (b, length, h, p), (g, n) = v.shape, k.shape[2:]
    count = ceil_div(length, segments.chunks * blocks.chunk)
    if states is None:  # no segment follows the last, so what that one adds is not needed
        count -= 1
    _borders_kernel[b * h * _pieces(p, n, blocks), count](
        k, v, *decay, initial, segments.parts, segments.kept, states, crossing, half, length, segments.chunks,
        h, g, p, n, k.stride(1), v.stride(1), reverse, *blocks,
        **register_limit(),
    )  # fmt: skip
