"""logprob = z[target] - log Σ exp z, and its gradient (onehot - softmax z) dz/dlogits, where z = cap(scale · logits).

logits is [rows, vocabulary], and a program takes one row. `pick` reads it once for the sum and once more to write the
gradient. `pick_unscaled` does both in one pass, by leaving the division by the sum to its caller. The gradient goes to
`dlogits`, which is either `logits` itself or a narrower tensor of that shape.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from areno.ops.backend import power_of_two
from areno.ops.device import LOG2_E, exp, store, tanh
from areno.ops.launch import Relaunched
from areno.ops.logprobs.reference import IGNORED

BLOCK, WARPS = 32768, 32
"""So large that few rows are under way at once, and the second read finds much of a row in the L2 cache."""
STREAM_BLOCK, STREAM_WARPS = 4096, 4
SLACK = tl.constexpr(32.0)
"""How many powers of two an unscaled probability may rise above 1."""


@triton.jit
def capped(logits: tl.tensor, SCALE: tl.constexpr, SOFTCAP: tl.constexpr) -> tl.tensor:
    z = logits.to(tl.float32) * SCALE
    if SOFTCAP is not None:
        z = SOFTCAP * tanh(z / SOFTCAP)
    return z


@triton.jit
def cap_slope(z: tl.tensor, SOFTCAP: tl.constexpr) -> tl.tensor:
    return 1.0 if SOFTCAP is None else 1 - (z / SOFTCAP) * (z / SOFTCAP)


@triton.jit
def normalizer(
    LOGITS: tl.tensor, vocabulary: int, SCALE: tl.constexpr, SOFTCAP: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tuple:
    """The row's largest z, and Σ exp(z - that)."""
    top, total = -1e30, 0.0
    for start in range(0, vocabulary, BLOCK):
        column = start + tl.arange(0, BLOCK)
        z = capped(tl.load(LOGITS + column, column < vocabulary, eviction_policy="evict_last"), SCALE, SOFTCAP)
        z = tl.where(column < vocabulary, z, -float("inf"))
        new_top = tl.maximum(top, tl.max(z))
        top, total = new_top, total * exp(top - new_top) + tl.sum(exp(z - new_top))
    return top, total


@Relaunched
@triton.jit
def _pick(
    LOGITS: tl.tensor, TARGETS: tl.tensor, UPSTREAM: tl.tensor, DLOGITS: tl.tensor, LOGPROBS: tl.tensor,
    vocabulary: int, SCALE: tl.constexpr, SOFTCAP: tl.constexpr, IGNORED: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0)
    LOGITS += row.to(tl.int64) * vocabulary
    DLOGITS += row.to(tl.int64) * vocabulary
    target = tl.load(TARGETS + row).to(tl.int32)
    # A target outside the vocabulary gives NaN: raising an error would take a host synchronisation.
    chosen = capped(tl.load(LOGITS + target, (target >= 0) & (target < vocabulary), float("nan")), SCALE, SOFTCAP)

    top, total = normalizer(LOGITS, vocabulary, SCALE, SOFTCAP, BLOCK)
    tl.store(LOGPROBS + row, tl.where(target == IGNORED, 0.0, chosen - top - tl.log(total)))

    if UPSTREAM is not None:
        tl.debug_barrier()  # every thread has read the chosen logit before one overwrites it
        upstream = tl.where(target == IGNORED, 0.0, tl.load(UPSTREAM + row) * SCALE)
        share = upstream / total
        last = (tl.cdiv(vocabulary, BLOCK) - 1) * BLOCK
        for start in range(0, vocabulary, BLOCK):
            column = last - start + tl.arange(0, BLOCK)  # backwards: the end of the row is the freshest in the cache
            z = capped(tl.load(LOGITS + column, column < vocabulary, eviction_policy="evict_first"), SCALE, SOFTCAP)
            gradient = tl.where(column == target, upstream, 0.0) - share * exp(z - top)
            store(DLOGITS + column, gradient * cap_slope(z, SOFTCAP), column < vocabulary)


@Relaunched
@triton.jit
def _pick_unscaled(
    LOGITS: tl.tensor, TARGETS: tl.tensor, FACTORS: tl.tensor, DLOGITS: tl.tensor, LOGPROBS: tl.tensor, vocabulary: int,
    SCALE: tl.constexpr, SOFTCAP: tl.constexpr, IGNORED: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0)
    LOGITS += row.to(tl.int64) * vocabulary
    DLOGITS += row.to(tl.int64) * vocabulary
    target = tl.load(TARGETS + row).to(tl.int32)
    known = (target >= 0) & (target < vocabulary)
    chosen = capped(tl.load(LOGITS + target, known, float("nan")), SCALE, SOFTCAP)
    tl.debug_barrier()

    # Probabilities are in units of 2^top, and `others` is their sum without the target's.
    top, others = tl.where(known, tl.maximum(tl.ceil(chosen * LOG2_E), -1e30), -1e30), 0.0
    for start in range(0, vocabulary, BLOCK):
        column = start + tl.arange(0, BLOCK)
        z = capped(tl.load(LOGITS + column, column < vocabulary, 0.0), SCALE, SOFTCAP)
        power = tl.where((column < vocabulary) & (column != target), z * LOG2_E, -float("inf"))
        highest = tl.ceil(tl.max(power))
        if highest > top + SLACK:  # which is rare. A power of two rescales what is written without rounding it again
            shrink = tl.exp2(top - highest)
            for earlier in range(0, start, BLOCK):
                written = DLOGITS + earlier + tl.arange(0, BLOCK)
                store(written, tl.load(written).to(tl.float32) * shrink)
            top, others = highest, others * shrink
        p = tl.exp2(power - top)
        others += tl.sum(p)
        store(DLOGITS + column, -p * cap_slope(z, SOFTCAP), column < vocabulary)

    tl.debug_barrier()
    store(DLOGITS + target, others * cap_slope(chosen, SOFTCAP), known)
    own = chosen * LOG2_E - top
    total = others + tl.exp2(own)
    tl.store(LOGPROBS + row, tl.where(target == IGNORED, 0.0, (own - tl.log2(total)) / LOG2_E))
    tl.store(FACTORS + row, tl.where(target == IGNORED, 0.0, tl.load(FACTORS + row) * SCALE / total))


@Relaunched
@triton.jit
def _entropy(
    LOGITS: tl.tensor, OUT: tl.tensor, vocabulary: int, SCALE: tl.constexpr, SOFTCAP: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """With d = z - top, it is log Σ exp d - Σ d exp d / Σ exp d."""
    LOGITS += tl.program_id(0).to(tl.int64) * vocabulary
    top, total, weighted = -1e30, 0.0, 0.0
    for start in range(0, vocabulary, BLOCK):
        column = start + tl.arange(0, BLOCK)
        z = tl.where(column < vocabulary, capped(tl.load(LOGITS + column, column < vocabulary), SCALE, SOFTCAP), -2e30)
        new_top = tl.maximum(top, tl.max(z))
        d, decay = z - new_top, exp(top - new_top)
        weighted = (weighted + total * (top - new_top)) * decay + tl.sum(d * exp(d))
        top, total = new_top, total * decay + tl.sum(exp(d))
    tl.store(OUT + tl.program_id(0), tl.log(total) - weighted / total)


def entropy(logits: Tensor, scale: float, softcap: float | None) -> Tensor:
    (rows, vocabulary), out = logits.shape, logits.new_empty(len(logits), dtype=torch.float32)
    block = min(power_of_two(vocabulary), STREAM_BLOCK)
    _entropy[(rows,)](logits, out, vocabulary, scale, softcap, block, num_warps=STREAM_WARPS)
    return out


def pick(
    logits: Tensor, targets: Tensor, scale: float, softcap: float | None, upstream: Tensor | None, dlogits: Tensor
) -> Tensor:
    rows, vocabulary = logits.shape
    logprobs = logits.new_empty(rows, dtype=torch.float32)
    block = min(power_of_two(vocabulary), BLOCK)
    warps = max(WARPS * block // BLOCK, 1)
    _pick[(rows,)](
        logits, targets, upstream, dlogits, logprobs, vocabulary, scale, softcap, IGNORED, block, num_warps=warps
    )
    return logprobs


def pick_unscaled(
    logits: Tensor, targets: Tensor, scale: float, softcap: float | None, factors: Tensor, dlogits: Tensor
) -> Tensor:
    """`factors` [rows] comes with the upstream gradient, and leaves with what each row of `dlogits` is to be scaled by.

    `dlogits` must have float32's range.
    """
    rows, vocabulary = logits.shape
    logprobs, block = logits.new_empty(rows, dtype=torch.float32), min(power_of_two(vocabulary), STREAM_BLOCK)
    _pick_unscaled[(rows,)](
        logits, targets, factors, dlogits, logprobs, vocabulary, scale, softcap, IGNORED, block, num_warps=STREAM_WARPS
    )
    return logprobs
