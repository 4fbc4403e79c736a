"""Samples a token from each row of logits, reading them once.

The first kernel gives each block of the vocabulary its largest logit and its weight. The second finds the block in
which the cumulative weight reaches the draw, and then the token in that block.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from areno.ops.backend import ceil_div, rows_of
from areno.ops.launch import Relaunched

BLOCK = tl.constexpr(2048)


@triton.jit
def _block(LOGITS: tl.tensor, block: tl.tensor, temperature: float, VOCABULARY: tl.constexpr) -> tl.tensor:
    token = block * BLOCK + tl.arange(0, BLOCK)
    return tl.load(LOGITS + token, token < VOCABULARY, -float("inf")).to(tl.float32) / temperature


@triton.jit
def _reached(weights: tl.tensor, target: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The first place with a weight where their running sum reaches `target`, and the sum before it.

    Rounding may leave the whole sum just short. Then it is the last place with a weight.
    """
    place = tl.arange(0, weights.shape[0])
    last = tl.max(tl.where(weights > 0, place, 0))
    found = tl.min(tl.where((tl.cumsum(weights, 0) >= target) & (weights > 0), place, last))
    return found, tl.sum(tl.where(place < found, weights, 0.0))


@Relaunched
@triton.jit
def _weigh(
    LOGITS: tl.tensor, TOPS: tl.tensor, WEIGHTS: tl.tensor, stride: int, temperature: float, VOCABULARY: tl.constexpr
) -> None:
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    logits = _block(LOGITS + row * stride, block, temperature, VOCABULARY)
    top = tl.maximum(tl.max(logits), -3e38)
    tl.store(TOPS + row * tl.num_programs(1) + block, top)
    tl.store(WEIGHTS + row * tl.num_programs(1) + block, tl.sum(tl.exp(logits - top)))


@Relaunched
@triton.jit
def _pick(
    LOGITS: tl.tensor, TOPS: tl.tensor, WEIGHTS: tl.tensor, DRAWS: tl.tensor, TOKENS: tl.tensor, LOGPROBS: tl.tensor,
    stride: int, temperature: float, VOCABULARY: tl.constexpr, BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    """Without DRAWS it picks the likeliest token."""
    row, each = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(BLOCKS))
    tops = tl.load(TOPS + row * BLOCKS + each, each < BLOCKS, -float("inf"))
    top = tl.max(tops)
    weights = tl.load(WEIGHTS + row * BLOCKS + each, each < BLOCKS, 0.0) * tl.exp(tops - top)
    total = tl.sum(weights)
    if DRAWS is None:
        block = tl.argmax(tops, 0)
        logits = _block(LOGITS + row * stride, block, temperature, VOCABULARY)
        place = tl.argmax(logits, 0)
    else:
        target = tl.load(DRAWS + row) * total
        block, before = _reached(weights, target)
        logits = _block(LOGITS + row * stride, block, temperature, VOCABULARY)
        place, _ = _reached(tl.exp(logits - top), target - before)
    tl.store(TOKENS + row, tl.minimum(block * BLOCK + place, VOCABULARY - 1))  # NaN logits still give some token
    tl.store(LOGPROBS + row, tl.sum(tl.where(tl.arange(0, BLOCK) == place, logits, 0.0)) - top - tl.log(total))


def choose(logits: Tensor, draws: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    (rows, vocabulary), logits = logits.shape, rows_of(logits)
    blocks, sizes = ceil_div(vocabulary, BLOCK.value), (logits.stride(0), float(temperature or 1), vocabulary)
    tops, weights = (logits.new_empty(rows, blocks, dtype=torch.float32) for _ in range(2))
    tokens, logprobs = logits.new_empty(rows, dtype=torch.int64), tops.new_empty(rows)
    _weigh[(rows, blocks)](logits, tops, weights, *sizes)
    _pick[(rows,)](logits, tops, weights, draws.contiguous() if temperature else None, tokens, logprobs, *sizes, blocks)
    return tokens, logprobs
