"""logprob = z[target] - log Σ exp z, and its gradient (onehot - softmax z) dz/dlogits, where z = cap(scale · logits).

logits is [rows, vocabulary]. A program reads its row once for the sum and once more, from the L2 cache, to write the
gradient in its place.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from areno.ops.backend import power_of_two
from areno.ops.device import exp, store, tanh
from areno.ops.launch import Relaunched
from areno.ops.logprobs.reference import IGNORED

BLOCK, WARPS = 32768, 32


@triton.jit
def _capped(logits: tl.tensor, SCALE: tl.constexpr, SOFTCAP: tl.constexpr) -> tl.tensor:
    z = logits.to(tl.float32) * SCALE
    if SOFTCAP is not None:
        z = SOFTCAP * tanh(z / SOFTCAP)
    return z


@Relaunched
@triton.jit
def _pick(
    LOGITS: tl.tensor, TARGETS: tl.tensor, UPSTREAM: tl.tensor, LOGPROBS: tl.tensor, vocabulary: int,
    SCALE: tl.constexpr, SOFTCAP: tl.constexpr, IGNORED: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0)
    LOGITS += row.to(tl.int64) * vocabulary
    target = tl.load(TARGETS + row).to(tl.int32)
    # A target outside the vocabulary gives NaN: raising an error would take a host synchronisation.
    chosen = _capped(tl.load(LOGITS + target, (target >= 0) & (target < vocabulary), float("nan")), SCALE, SOFTCAP)

    top, total = -1e30, 0.0
    for start in range(0, vocabulary, BLOCK):
        column = start + tl.arange(0, BLOCK)
        z = _capped(tl.load(LOGITS + column, column < vocabulary, eviction_policy="evict_last"), SCALE, SOFTCAP)
        z = tl.where(column < vocabulary, z, -float("inf"))
        new_top = tl.maximum(top, tl.max(z))
        top, total = new_top, total * exp(top - new_top) + tl.sum(exp(z - new_top))
    tl.store(LOGPROBS + row, tl.where(target == IGNORED, 0.0, chosen - top - tl.log(total)))

    if UPSTREAM is not None:
        tl.debug_barrier()  # every thread has read the chosen logit before one overwrites it
        upstream = tl.where(target == IGNORED, 0.0, tl.load(UPSTREAM + row) * SCALE)
        share = upstream / total
        last = (tl.cdiv(vocabulary, BLOCK) - 1) * BLOCK
        for start in range(0, vocabulary, BLOCK):
            column = last - start + tl.arange(0, BLOCK)  # backwards: the end of the row is the freshest in the cache
            z = _capped(tl.load(LOGITS + column, column < vocabulary, eviction_policy="evict_first"), SCALE, SOFTCAP)
            gradient = tl.where(column == target, upstream, 0.0) - share * exp(z - top)
            if SOFTCAP is not None:
                gradient *= 1 - (z / SOFTCAP) * (z / SOFTCAP)
            store(LOGITS + column, gradient, column < vocabulary)


def pick(logits: Tensor, targets: Tensor, scale: float, softcap: float | None, upstream: Tensor | None) -> Tensor:
    rows, vocabulary = logits.shape
    logprobs = logits.new_empty(rows, dtype=torch.float32)
    block = min(power_of_two(vocabulary), BLOCK)
    warps = max(WARPS * block // BLOCK, 1)
    _pick[(rows,)](logits, targets, upstream, logprobs, vocabulary, scale, softcap, IGNORED, block, num_warps=warps)
    return logprobs
