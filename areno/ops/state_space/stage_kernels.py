"""Kernels of the separate stages, under the names of their formulas in `reference`. All tensors are contiguous.

Here the levels are natural logarithms, and a chunk is of any size.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from areno.ops.backend import as_rows, ceil_div
from areno.ops.device import dot, narrow
from areno.ops.launch import Relaunched
from areno.ops.state_space.arguments import Steps
from areno.ops.state_space.decay import decay
from areno.ops.state_space.tiles import load_tile, store_tile
from areno.ops.state_space.tiling import tiling

_PASSING_BLOCK = 512


def chunk_cumsum(dt: Tensor, A: Tensor, bias: Tensor | None, size: int, steps: Steps) -> tuple[Tensor, Tensor]:
    both = decay(as_rows(dt), A, bias, None, steps, size, base=math.e).tokens.unflatten(2, (-1, size))
    return both[..., 0].contiguous(), both[..., 1].contiguous()


@triton.jit
def _locate(length: int, H: tl.constexpr, CHUNK: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The program's head, its chunk's first row and count of real tokens, and where that chunk's levels start."""
    chunks, program = tl.cdiv(length, CHUNK), tl.program_id(0).to(tl.int64)
    batch, chunk, head = program // H // chunks, program // H % chunks, program % H
    count = tl.minimum(length - chunk * CHUNK, CHUNK).to(tl.int32)
    return head, batch * length + chunk * CHUNK, count, ((batch * H + head) * chunks + chunk) * CHUNK


@Relaunched
@triton.jit(do_not_specialize=["length"])
def _chunk_state_kernel(
    x: tl.tensor, B: tl.tensor, deltas: tl.tensor, levels: tl.tensor, states: tl.tensor, length: int,
    H: tl.constexpr, G: tl.constexpr, P: tl.constexpr, N: tl.constexpr,
    CHUNK: tl.constexpr, TILE: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """One program for a chunk, a head and a slice of p."""
    head, row, count, place = _locate(length, H, CHUNK)
    p, n = tl.program_id(1) * BLOCK_P + tl.arange(0, BLOCK_P), tl.arange(0, BLOCK_N)
    last = tl.load(levels + place + CHUNK - 1).to(tl.float32)
    state = tl.zeros((BLOCK_P, BLOCK_N), tl.float32)
    for first in range(0, count, TILE):
        j = first + tl.arange(0, TILE)
        level = tl.load(levels + place + j, j < count, 0.0).to(tl.float32)
        write = tl.exp(last - level) * tl.load(deltas + place + j, j < count, 0.0)
        values = load_tile(x + (row * H + head) * P, j, count, H * P, p, P)
        keys = load_tile(B + (row * G + head // (H // G)) * N, j, count, G * N, n, N)
        state = dot(tl.trans(narrow(values.to(tl.float32) * write[:, None], keys.dtype)), keys, state)
    store_tile(states + tl.program_id(0).to(tl.int64) * (P * N), p, P, N, n, N, state)


def chunk_state(x: Tensor, B: Tensor, deltas: Tensor, levels: Tensor) -> Tensor:
    (b, length, h, p), (g, n), (chunks, size) = x.shape, B.shape[2:], deltas.shape[2:]
    blocks = tiling(x, B).scan
    states = x.new_empty(b, chunks, h, p, n, dtype=torch.float32)
    _chunk_state_kernel[b * chunks * h, ceil_div(p, blocks.block_p)](
        x, B, deltas, levels, states, length, h, g, p, n, size, blocks.tile, blocks.block_p, blocks.block_n
    )
    return states


@Relaunched
@triton.jit(do_not_specialize=["chunks"])
def _state_passing_kernel(
    own: tl.tensor, levels: tl.tensor, entering: tl.tensor, chunks: int,
    H: tl.constexpr, SIZE: tl.constexpr, CHUNK: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One program walks the chunks for a block of one head's state."""
    sequence = tl.program_id(0).to(tl.int64)
    element = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    state = tl.zeros((BLOCK,), tl.float32)
    for chunk in tl.range(chunks, num_stages=3):
        offsets = ((sequence // H * chunks + chunk) * H + sequence % H) * SIZE + element
        tl.store(entering + offsets, state, element < SIZE)
        through = tl.exp(tl.load(levels + (sequence * chunks + chunk + 1) * CHUNK - 1).to(tl.float32))
        state = through * state + tl.load(own + offsets, element < SIZE, 0.0).to(tl.float32)


def state_passing(states: Tensor, levels: Tensor) -> Tensor:
    b, chunks, h, p, n = states.shape
    entering = states.new_empty(states.shape, dtype=torch.float32)
    _state_passing_kernel[b * h, ceil_div(p * n, _PASSING_BLOCK)](
        states, levels, entering, chunks, h, p * n, levels.shape[3], _PASSING_BLOCK
    )
    return entering


@Relaunched
@triton.jit(do_not_specialize=["length"])
def _chunk_scan_kernel(
    x: tl.tensor, states: tl.tensor, C: tl.tensor, levels: tl.tensor, D: tl.tensor, B: tl.tensor, deltas: tl.tensor,
    y: tl.tensor, length: int, H: tl.constexpr, G: tl.constexpr, P: tl.constexpr, N: tl.constexpr,
    CHUNK: tl.constexpr, TILE: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """One program for a tile of a chunk, a head and a slice of p."""
    head, row, count, place = _locate(length, H, CHUNK)
    p, n = tl.program_id(1) * BLOCK_P + tl.arange(0, BLOCK_P), tl.arange(0, BLOCK_N)
    i = tl.program_id(2) * TILE + tl.arange(0, TILE)
    x += (row * H + head) * P
    group = (row * G + head // (H // G)) * N
    queries = load_tile(C + group, i, count, G * N, n, N)
    level = tl.load(levels + place + i, i < count, 0.0).to(tl.float32)[:, None]
    state = load_tile(states + tl.program_id(0).to(tl.int64) * (P * N), p, P, N, n, N)
    out = dot(queries, tl.trans(narrow(state, queries.dtype))) * tl.exp(level)
    for first in range(0, tl.minimum((tl.program_id(2) + 1) * TILE, count), TILE):
        j = first + tl.arange(0, TILE)
        gap = level - tl.load(levels + place + j, j < count, 0.0).to(tl.float32)[None, :]
        weights = dot(queries, tl.trans(load_tile(B + group, j, count, G * N, n, N)))
        weights *= tl.exp(tl.where((j[None, :] <= i[:, None]) & (i[:, None] < count), gap, -float("inf")))
        weights *= tl.load(deltas + place + j, j < count, 0.0)[None, :]
        out = dot(narrow(weights, queries.dtype), load_tile(x, j, count, H * P, p, P), out)
    if D is not None:
        out += tl.load(D + head).to(tl.float32) * load_tile(x, i, count, H * P, p, P).to(tl.float32)
    store_tile(y + (row * H + head) * P, i, count, H * P, p, P, out)


def chunk_scan(
    x: Tensor, states: Tensor, C: Tensor, levels: Tensor, D: Tensor | None, B: Tensor, deltas: Tensor
) -> Tensor:
    (b, length, h, p), (g, n), (chunks, size) = x.shape, B.shape[2:], deltas.shape[2:]
    blocks = tiling(x, B).scan
    y = x.new_empty(x.shape)
    _chunk_scan_kernel[b * chunks * h, ceil_div(p, blocks.block_p), ceil_div(size, blocks.tile)](
        x, states, C, levels, D, B, deltas, y, length,
        h, g, p, n, size, blocks.tile, blocks.block_p, blocks.block_n, num_stages=2,
    )  # fmt: skip
    return y
