"""A student's divergence from a teacher, and its gradient by the student's z = cap(scale · logits).

With q the student's probabilities, p the teacher's and m their mean, those are

    forward   KL(p ‖ q)                     q - p
    reverse   KL(q ‖ p)                     q (log q - log p - KL(q ‖ p))
    jsd       (KL(q ‖ m) + KL(p ‖ m)) / 2   q (log q - log m - KL(q ‖ m)) / 2

Both models' logits are [rows, vocabulary]. A program takes one row of each, and reads them three times: for the two
sums, for the value, and to write the gradient in the place of the student's.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from areno.ops.backend import power_of_two
from areno.ops.device import exp, store
from areno.ops.launch import Relaunched
from areno.ops.logprobs.kernels import cap_slope, capped, normalizer
from areno.ops.logprobs.reference import IGNORED, Cap, Kind

BLOCK, WARPS = 8192, 16


@triton.jit
def _log_mean(log_q: tl.tensor, log_p: tl.tensor) -> tl.tensor:
    return tl.maximum(log_q, log_p) + tl.log(0.5 + 0.5 * exp(-tl.abs(log_q - log_p)))


@Relaunched
@triton.jit
def _compare(
    LOGITS: tl.tensor, TAUGHT: tl.tensor, TARGETS: tl.tensor, UPSTREAM: tl.tensor,
    DIVERGENCES: tl.tensor, LOGPROBS: tl.tensor, vocabulary: int, taught_stride: int, KIND: tl.constexpr,
    SCALE: tl.constexpr, SOFTCAP: tl.constexpr, TAUGHT_SCALE: tl.constexpr, TAUGHT_SOFTCAP: tl.constexpr,
    IGNORED: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0)
    LOGITS += row.to(tl.int64) * vocabulary
    TAUGHT += row.to(tl.int64) * taught_stride
    target = tl.load(TARGETS + row).to(tl.int32)
    chosen = capped(tl.load(LOGITS + target, (target >= 0) & (target < vocabulary), float("nan")), SCALE, SOFTCAP)
    top, total = normalizer(LOGITS, vocabulary, SCALE, SOFTCAP, BLOCK)
    taught_top, taught_total = normalizer(TAUGHT, vocabulary, TAUGHT_SCALE, TAUGHT_SOFTCAP, BLOCK)
    log_total, taught_log_total = tl.log(total), tl.log(taught_total)

    student_kl, teacher_kl = 0.0, 0.0  # each from the other model, or for jsd from their mean
    for start in range(0, vocabulary, BLOCK):
        column = start + tl.arange(0, BLOCK)
        inside = column < vocabulary
        log_q = capped(tl.load(LOGITS + column, inside), SCALE, SOFTCAP) - top - log_total
        log_p = capped(tl.load(TAUGHT + column, inside), TAUGHT_SCALE, TAUGHT_SOFTCAP) - taught_top - taught_log_total
        if KIND != "forward":
            other = _log_mean(log_q, log_p) if KIND == "jsd" else log_p
            student_kl += tl.sum(tl.where(inside, exp(log_q) * (log_q - other), 0.0))
        if KIND != "reverse":
            other = _log_mean(log_q, log_p) if KIND == "jsd" else log_q
            teacher_kl += tl.sum(tl.where(inside, exp(log_p) * (log_p - other), 0.0))
    half = 0.5 if KIND == "jsd" else 1.0
    tl.store(DIVERGENCES + row, tl.where(target == IGNORED, 0.0, half * (student_kl + teacher_kl)))
    tl.store(LOGPROBS + row, tl.where(target == IGNORED, 0.0, chosen - top - log_total))

    if UPSTREAM is not None:
        tl.debug_barrier()  # every thread has read the chosen logit before one overwrites it
        upstream = tl.where(target == IGNORED, 0.0, tl.load(UPSTREAM + row) * SCALE * half)
        for start in range(0, vocabulary, BLOCK):
            column = start + tl.arange(0, BLOCK)
            inside = column < vocabulary
            z = capped(tl.load(LOGITS + column, inside), SCALE, SOFTCAP)
            taught = capped(tl.load(TAUGHT + column, inside), TAUGHT_SCALE, TAUGHT_SOFTCAP)
            log_q, log_p = z - top - log_total, taught - taught_top - taught_log_total
            if KIND == "forward":
                gradient = exp(log_q) - exp(log_p)
            else:
                other = _log_mean(log_q, log_p) if KIND == "jsd" else log_p
                gradient = exp(log_q) * (log_q - other - student_kl)
            store(LOGITS + column, upstream * gradient * cap_slope(z, SOFTCAP), inside)


def compare(
    logits: Tensor, taught: Tensor, targets: Tensor, kind: Kind, cap: Cap, teacher_cap: Cap, upstream: Tensor | None
) -> tuple[Tensor, Tensor]:
    rows, vocabulary = logits.shape
    divergences, logprobs = (logits.new_empty(rows, dtype=torch.float32) for _ in range(2))
    block = min(power_of_two(vocabulary), BLOCK)
    _compare[(rows,)](
        logits, taught, targets, upstream, divergences, logprobs, vocabulary, taught.stride(0),
        kind, *cap, *teacher_cap, IGNORED, block, num_warps=max(WARPS * block // BLOCK, 1),
    )  # fmt: skip
    return divergences, logprobs
