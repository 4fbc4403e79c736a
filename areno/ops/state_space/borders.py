"""The states at chunk borders, as [n, p]. One program walks a sequence, or a segment of it, for a block of one state.

Forwards, with (k, v) = (B, x), it finds the state that enters each chunk. In reverse, with (C, dy), it finds the
gradient of the state that leaves each chunk, and writes it in that state's place. It meets the two there, and their
inner product is the share of the loss that crosses the whole chunk.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from areno.ops.backend import ceil_div
from areno.ops.device import dot, narrow
from areno.ops.state_space.decay import Decay
from areno.ops.state_space.tiles import Segments, border_decays, load_decay, load_tile, starting_state, store_tile
from areno.ops.state_space.tiling import Blocks, three_to_a_multiprocessor


@triton.jit(do_not_specialize=["length", "span"])
def _borders_kernel(
    k: tl.tensor, v: tl.tensor, decay: tl.tensor, documents: tl.tensor, initial: tl.tensor,
    known_cuts: tl.tensor, cuts: tl.tensor, states: tl.tensor, crossing: tl.tensor, length: int, span: int,
    H: tl.constexpr, G: tl.constexpr, P: tl.constexpr, N: tl.constexpr,
    K_STRIDE: tl.constexpr, V_STRIDE: tl.constexpr, REVERSE: tl.constexpr,
    CHUNK: tl.constexpr, TILE: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_N: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    TILES: tl.constexpr = CHUNK // TILE
    ACROSS: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    PIECES: tl.constexpr = (P + BLOCK_P - 1) // BLOCK_P * ACROSS
    sequence, piece = (tl.program_id(0) // PIECES).to(tl.int64), tl.program_id(0) % PIECES
    batch, head, segment = sequence // H, sequence % H, tl.program_id(1)
    t, chunks = tl.arange(0, TILE), tl.cdiv(length, CHUNK)
    p, n = piece // ACROSS * BLOCK_P + tl.arange(0, BLOCK_P), piece % ACROSS * BLOCK_N + tl.arange(0, BLOCK_N)
    k += head // (H // G) * N
    v += head * P
    decay += sequence * chunks * (2 * CHUNK)
    if documents is not None:
        documents += batch * chunks * CHUNK
    state = starting_state(initial, known_cuts, sequence, segment, tl.num_programs(1), n, p, N, P)

    # Borders are counted along the walk, which ends at the last one that is wanted.
    first, last, cut_count = segment * span, chunks - 1, (chunks - 1) // span
    if known_cuts is not None:
        last = tl.minimum(first + span - 1, last)
    if states is None:
        last = cut_count * span
    for step in tl.range(first * TILES, last * TILES + 1, num_stages=STAGES):
        start = (chunks * TILES - 1 - step if REVERSE else step) * TILE
        chunk, row = start // CHUNK, batch * length + start
        keys = load_tile(k + row * K_STRIDE, t, length - start, K_STRIDE, n, N)
        values = load_tile(v + row * V_STRIDE, t, length - start, V_STRIDE, p, P)
        delta, level, document = load_decay(decay, documents, start, TILE)
        since, until, through = border_decays(decay, documents, level, document, chunk * CHUNK, CHUNK, CHUNK)
        write = since if REVERSE else until * delta

        border, at_border = step // TILES, step % TILES == 0
        slot = ((batch * chunks + chunk) * H + head) * (N * P)
        if REVERSE:  # outside the branch, where Triton can fetch it ahead
            entering = load_tile(states + slot, n, tl.where(at_border, N, 0), P, p, P)
        if at_border:
            if REVERSE:
                share = through * tl.sum(entering.to(tl.float32) * state)
                tl.store(crossing + (sequence * chunks + chunk) * PIECES + piece, share)
            if states is not None:
                store_tile(states + slot, n, N, P, p, P, state)
            if cuts is not None:
                height = tl.where((border > 0) & (border % span == 0), N, 0)
                store_tile(cuts + (sequence * cut_count + border // span - 1) * (N * P), n, height, P, p, P, state)
            state *= through
        state = dot(tl.trans(keys), narrow(values.to(tl.float32) * write[:, None], keys.dtype), state)


def find_cuts(B: Tensor, x: Tensor, decay: Decay, initial: Tensor | None, count: int, blocks: Blocks) -> Segments:
    """Cuts the forward walk into at most `count` segments."""
    segments = _unknown_segments(B, x, count, blocks)
    _walk(B, x, decay, initial, segments.chunks, blocks, cuts=segments.cuts)
    return segments


def entering_states(
    B: Tensor, x: Tensor, decay: Decay, initial: Tensor | None, segments: Segments | None, blocks: Blocks
) -> Tensor:
    """The state that enters each chunk, [b, chunks, h, n, p]. With `segments`, those are walked side by side."""
    b, length, h, p = x.shape
    states = x.new_empty(b, ceil_div(length, blocks.chunk), h, B.shape[3], p)
    span, known_cuts = segments or (states.shape[1], None)
    _walk(B, x, decay, initial, span, blocks, known_cuts=known_cuts, states=states)
    return states


def swap_for_gradients(
    states: Tensor, C: Tensor, dy: Tensor, decay: Decay, d_final: Tensor | None, count: int, blocks: Blocks
) -> tuple[Tensor, Segments]:
    """Overwrites `states` with the gradients of the leaving states.

    Returns the crossing shares, [b, h, chunks, blocks of a state], and the reverse walk in at most `count` segments.
    """
    b, chunks, h, n, p = states.shape
    crossing = dy.new_empty(b, h, chunks, _pieces(p, n, blocks), dtype=torch.float32)
    segments = _unknown_segments(C, dy, count, blocks)
    _walk(C, dy, decay, d_final, segments.chunks, blocks, cuts=segments.cuts, states=states, crossing=crossing)
    return crossing, segments


def _unknown_segments(k: Tensor, v: Tensor, count: int, blocks: Blocks) -> Segments:
    b, length, h, p = v.shape
    span = ceil_div(length, count * blocks.chunk)
    return Segments(span, v.new_empty(b, h, (length - 1) // (span * blocks.chunk), k.shape[3], p))


def _pieces(p: int, n: int, blocks: Blocks) -> int:
    return ceil_div(p, blocks.block_p) * ceil_div(n, blocks.block_n)


def _walk(
    k: Tensor, v: Tensor, decay: Decay, initial: Tensor | None, span: int, blocks: Blocks, *,
    known_cuts: Tensor | None = None, cuts: Tensor | None = None,
    states: Tensor | None = None, crossing: Tensor | None = None,
) -> None:  # fmt: skip
    (b, length, h, p), (g, n) = v.shape, k.shape[2:]
    _borders_kernel[b * h * _pieces(p, n, blocks), 1 if known_cuts is None else known_cuts.shape[2] + 1](
        k, v, *decay, initial, known_cuts, cuts, states, crossing, length, span,
        h, g, p, n, k.stride(1), v.stride(1), crossing is not None, *blocks,
        **(three_to_a_multiprocessor() if crossing is None and known_cuts is None else {}),
    )  # fmt: skip
