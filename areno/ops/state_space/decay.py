"""The step size Δ and the decay, computed from dt, and their gradients.

    Δ_t = clamp(softplus(dt_t + dt_bias))        level_t = Σ Δ_s A over the tokens s <= t of t's chunk

The state then decays by exp(level_i - level_j) from token j to token i of one chunk. A program takes one chunk of a
few heads.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from areno.ops.backend import ceil_div, power_of_two
from areno.ops.device import store
from areno.ops.launch import Relaunched
from areno.ops.state_space.arguments import Steps

_BLOCK_H = 8


class Decay(NamedTuple):
    """What every other kernel reads about a token. It is padded to whole chunks with tokens whose Δ is 0."""

    tokens: Tensor  # [b, h, padded length, 2]: Δ and the level
    documents: Tensor | None
    """[b, padded length, 2]: the places in the chunk at which a token's document begins and ends. They are -1 if it
    began in an earlier chunk, and the chunk size if it goes on into the next."""


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)


@triton.jit
def _step_size(
    dt: tl.tensor, bias: tl.tensor, heads: tl.tensor, inside: tl.tensor, low: float, high: float,
    H: tl.constexpr, SOFTPLUS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Δ and its derivative by dt, [heads, tokens]."""
    raw = tl.load(dt, mask=inside, other=0.0).to(tl.float32)
    if bias is not None:
        raw += tl.load(bias + heads, mask=heads < H, other=0.0).to(tl.float32)[:, None]
    low, high = tl.cast(low, tl.float32), tl.cast(high, tl.float32)  # torch.compile passes float64
    delta, slope = raw, 1.0
    if SOFTPLUS:
        small = tl.exp(-tl.abs(raw))
        rounded = 1.0 + small  # the second term below restores what this sum loses, as log1p would
        delta = tl.maximum(raw, 0.0) + (tl.log(rounded) + (small - (rounded - 1.0)) / rounded)
        slope = tl.where(raw > 0, 1.0, small) / rounded
    slope = tl.where(inside & (delta >= low) & (delta <= high), slope, 0.0)
    delta = tl.where(delta < low, low, tl.where(delta > high, high, delta))
    return tl.where(inside, delta, 0.0), slope


@Relaunched
@triton.jit(do_not_specialize=["length"])
def _decay_kernel(
    dt: tl.tensor, A: tl.tensor, bias: tl.tensor, seq_idx: tl.tensor,
    out: tl.tensor, documents: tl.tensor, length: int, low: float, high: float, UNIT: tl.constexpr,
    H: tl.constexpr, DT_STRIDE: tl.constexpr, SOFTPLUS: tl.constexpr,
    CHUNK: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_H: tl.constexpr,
) -> None:  # fmt: skip
    chunks = tl.cdiv(length, CHUNK)
    batch = (tl.program_id(0) // chunks).to(tl.int64)
    in_chunk = tl.arange(0, BLOCK_T) < CHUNK
    tokens = tl.program_id(0) % chunks * CHUNK + tl.arange(0, BLOCK_T)
    heads = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)
    real = in_chunk & (tokens < length)

    dt += (batch * length + tokens[None, :]) * DT_STRIDE + heads[:, None]
    delta, _ = _step_size(dt, bias, heads, (heads < H)[:, None] & real[None, :], low, high, H, SOFTPLUS)
    rate = tl.load(A + heads, mask=heads < H, other=0.0).to(tl.float32) * UNIT
    offsets = (batch * H + heads[:, None]) * chunks * CHUNK + tokens[None, :]
    written = (heads < H)[:, None] & in_chunk[None, :]
    both = tl.join(delta, tl.cumsum(delta * rate[:, None], 1))
    tl.store(out + 2 * offsets[:, :, None] + tl.arange(0, 2), both, mask=written[:, :, None])

    if seq_idx is not None:  # noqa: SIM102 (this one is decided at compile time)
        if tl.program_id(1) == 0:
            place, here = tl.arange(0, BLOCK_T), seq_idx + batch * length + tokens
            own = tl.load(here, mask=real, other=0)
            opens = own != tl.load(here - 1, mask=real & (tokens > 0), other=own)
            closes = own != tl.load(here + 1, mask=real & (tokens + 1 < length), other=own)
            begins = tl.associative_scan(tl.where(opens, place, -1), 0, _larger)
            ends = -tl.associative_scan(-tl.where(closes, place + 1, CHUNK), 0, _larger, reverse=True)
            twins = 2 * (batch * chunks * CHUNK + tokens[:, None]) + tl.arange(0, 2)
            tl.store(documents + twins, tl.join(begins, ends), mask=in_chunk[:, None])


def decay(
    dt: Tensor, A: Tensor, bias: Tensor | None, seq_idx: Tensor | None, steps: Steps, chunk: int, base: float = 2.0
) -> Decay:
    """Δ and the levels, as logarithms to `base`: the GPU's own exponential is to base 2."""
    b, length, h = dt.shape
    chunks = ceil_div(length, chunk)
    out = dt.new_empty(b, h, chunks * chunk, 2, dtype=torch.float32)
    documents = None if seq_idx is None else dt.new_empty(b, chunks * chunk, 2, dtype=torch.int32)
    _decay_kernel[b * chunks, ceil_div(h, _BLOCK_H)](
        dt, A, bias, seq_idx, out, documents, length, steps.low, steps.high, 1 / math.log(base),
        h, dt.stride(1), steps.softplus, chunk, power_of_two(chunk), _BLOCK_H,
    )  # fmt: skip
    return Decay(out, documents)


@Relaunched
@triton.jit(do_not_specialize=["length"])
def _decay_backward_kernel(
    dt: tl.tensor, A: tl.tensor, bias: tl.tensor,
    pair_sums: tl.tensor, incoming: tl.tensor, outgoing: tl.tensor, crossing: tl.tensor,
    ddt: tl.tensor, head_sums: tl.tensor,
    length: int, low: float, high: float,
    H: tl.constexpr, DT_STRIDE: tl.constexpr, DDT_STRIDE: tl.constexpr, SOFTPLUS: tl.constexpr,
    PIECES: tl.constexpr, CHUNK: tl.constexpr, TILE: tl.constexpr, BLOCK_H: tl.constexpr,
) -> None:  # fmt: skip
    TILES: tl.constexpr = CHUNK // TILE
    chunks = tl.cdiv(length, CHUNK)
    batch, chunk = (tl.program_id(0) // chunks).to(tl.int64), tl.program_id(0) % chunks
    place = tl.arange(0, CHUNK)[None, :]
    heads = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)
    rows = batch * length + chunk * CHUNK + place
    inside = (heads < H)[:, None] & (chunk * CHUNK + place < length)
    delta, slope = _step_size(dt + rows * DT_STRIDE + heads[:, None], bias, heads, inside, low, high, H, SOFTPLUS)

    # `reads` sums a token's shares with the earlier tokens of its chunk, and `writes` those with the later ones.
    # `writes`, `own` and `after` leave out the factor of the token's own Δ, which makes them gradients of that Δ.
    written = (heads < H)[:, None] & (chunk * CHUNK + place // TILE * TILE < length)  # whole tiles load faster
    block = (batch * H + heads[:, None]) * chunks + chunk
    pair_sums += block * (TILES + 3) * CHUNK + place
    reads = tl.zeros((BLOCK_H, CHUNK), tl.float32)
    writes = tl.zeros((BLOCK_H, CHUNK), tl.float32)
    for slot in tl.static_range(TILES + 1):
        part = tl.load(pair_sums + slot * CHUNK, mask=written, other=0.0)
        reads += tl.where(slot <= place // TILE, part, 0.0)
        writes += tl.where(slot > place // TILE, part, 0.0)
    own = tl.load(pair_sums + (TILES + 1) * CHUNK, mask=written, other=0.0)
    skip = tl.load(pair_sums + (TILES + 2) * CHUNK, mask=written, other=0.0)
    before = tl.load(incoming + block * CHUNK + place, mask=written, other=0.0)
    after = tl.load(outgoing + block * CHUNK + place, mask=written, other=0.0)

    # Token t's decay acts on every pair j < t <= i, so its gradient is the sum of those pairs' shares. Each end of a
    # pair lies in this chunk or outside it, which makes four kinds. Only the kind with both ends inside is found as a
    # difference, and that of float32 sums over the very same products, so little precision is lost.
    d_level = tl.cumsum(reads - delta * writes + before, 1, reverse=True)
    d_level += tl.cumsum(delta * after, 1) - delta * after
    for piece in range(PIECES):
        d_level += tl.load(crossing + block * PIECES + piece, mask=(heads < H)[:, None], other=0.0)

    rate = tl.load(A + heads, mask=heads < H, other=0.0).to(tl.float32)
    d_raw = (own + writes + after + rate[:, None] * d_level) * slope
    store(ddt + rows * DDT_STRIDE + heads[:, None], d_raw, inside)
    head_sums += tl.program_id(0).to(tl.int64) * 3 * H + heads
    tl.store(head_sums, tl.sum(delta * d_level, 1), mask=heads < H)
    tl.store(head_sums + H, tl.sum(d_raw, 1), mask=heads < H)
    tl.store(head_sums + 2 * H, tl.sum(skip, 1), mask=heads < H)


def decay_backward(
    dt: Tensor,
    A: Tensor,
    bias: Tensor | None,
    steps: Steps,
    pair_sums: Tensor,
    incoming: Tensor,
    outgoing: Tensor,
    crossing: Tensor,
    out: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The gradient of dt, and each chunk's part of those of A, dt_bias and D: [b · chunks, 3, h].

    Four arguments hold the shares of pairs of tokens, by where a pair lies in relation to a chunk: inside it
    (`pair_sums`), starting before it (`incoming`), ending after it (`outgoing`), or both (`crossing`).
    """
    b, length, h = dt.shape
    _, _, chunks, slots, chunk = pair_sums.shape
    ddt = dt.new_empty(b, length, h) if out is None else out
    head_sums = pair_sums.new_empty(b * chunks, 3, h)
    _decay_backward_kernel[b * chunks, ceil_div(h, 4)](
        dt, A, bias, pair_sums, incoming, outgoing, crossing, ddt, head_sums, length, steps.low, steps.high,
        h, dt.stride(1), ddt.stride(1), steps.softplus, crossing.shape[-1], chunk, chunk // (slots - 3), 4,
    )  # fmt: skip
    return ddt, head_sums
