"""The head and its softmax, a chunk of rows at a time, so that the full logits never exist.

A row's log-probability depends on that row alone, so its gradient by the hidden state can be formed while the chunk's
logits are at hand, and be scaled by the upstream gradient later. The gradient of the head mixes the rows. It is known
that early only if they all share one upstream value, as in a sum. Otherwise the backward forms the logits again.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from areno.ops.backend import ceil_div, use_triton, widen
from areno.ops.logprobs import reference

GPU_LOGITS, CPU_LOGITS = 2**28, 2**24
"""Logits in a chunk. A GPU needs some 2,000 rows of a large vocabulary for its products to run at full speed."""
WIDENED = 2**20
"""Weights that a CPU widens at a time. They stay in its cache."""

Needs = tuple[bool, ...]
Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]
Measure = Callable[[Tensor, slice, Tensor | None, Tensor], Tensor]
"""`measure(logits, rows, upstream, dlogits)` gives a number for each row. With `upstream` it also fills `dlogits`,
which is `logits` itself unless those are wider than the hidden states."""


class LinearLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor,
        scale: float, softcap: float | None, float32_logits: bool, summed: bool, needs: Needs, entropies: Tensor | None,
    ) -> Tensor:  # fmt: skip
        ctx.options = options = scale, softcap, float32_logits
        ctx.needs, ctx.early = needs, summed or not any(needs[1:])
        upstream = widen(hidden.new_ones(len(hidden))) if ctx.early and any(needs) else None
        logprobs, gradients = _logprobs(hidden, weight, bias, targets, upstream, needs, *options, entropies=entropies)
        ctx.dtypes = hidden.dtype, weight.dtype
        ctx.save_for_backward(*(gradients if ctx.early else (hidden, weight, bias, targets)))
        return logprobs.sum() if summed else logprobs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.early:
            gradients, factor = ctx.saved_tensors, upstream
        else:
            hidden, weight, bias, targets = ctx.saved_tensors
            factor = upstream.abs().amax().clamp_min(1e-30) if len(upstream) else upstream.new_ones(())
            _, gradients = _logprobs(hidden, weight, bias, targets, upstream / factor, ctx.needs, *ctx.options)
        return *scaled(gradients, factor, ctx.dtypes), *[None] * 7


def _logprobs(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor,
    upstream: Tensor | None, needs: Needs, scale: float, softcap: float | None, float32_logits: bool,
    *, entropies: Tensor | None = None,
) -> tuple[Tensor, Gradients]:  # fmt: skip
    pick, entropy, factors = reference.pick, reference.entropy, None
    if use_triton(hidden):
        from areno.ops.logprobs.kernels import entropy, pick, pick_unscaled  # type: ignore[assignment]

        if upstream is not None and not any(needs[1:]) and hidden.dtype == torch.bfloat16:
            # With a frozen head the rows never mix, so each can be scaled after the product, where it is narrow.
            pick, factors = pick_unscaled, upstream.clone()  # type: ignore[assignment]

    def measure(logits: Tensor, rows: slice, upstream: Tensor | None, dlogits: Tensor) -> Tensor:
        if entropies is not None:
            entropies[rows] = entropy(logits, scale, softcap)
        return pick(logits, targets[rows], scale, softcap, upstream if factors is None else factors[rows], dlogits)

    logprobs, (dhidden, dweight, dbias) = sweep(hidden, weight, bias, measure, scale, upstream, needs, float32_logits)
    if dhidden is not None and factors is not None:
        dhidden *= factors[:, None]
    return logprobs, (dhidden, dweight, dbias)


def sweep(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, measure: Measure,
    scale: float, upstream: Tensor | None, needs: Needs, float32_logits: bool = False,
) -> tuple[Tensor, Gradients]:  # fmt: skip
    """Each row's measure and, under an `upstream` [rows] of at most 1, the needed gradients in float32."""
    wide = torch.promote_types(hidden.dtype, torch.float32)
    values = hidden.new_empty(len(hidden), dtype=wide)
    dhidden, dweight, dbias = (
        torch.zeros_like(x, dtype=wide) if x is not None and need and upstream is not None else None
        for x, need in zip((hidden, weight, bias), needs, strict=True)
    )
    weight, bias = weight.to(hidden.dtype), None if bias is None else bias.to(hidden.dtype)
    lift = 2.0**14 / max(abs(scale), 1) if hidden.dtype == torch.float16 else 1.0  # or small probabilities underflow
    upstream = None if upstream is None else lift * upstream
    # The gradient of wider logits has a narrow buffer of its own, for its products. So a logit takes 6 bytes, not 2.
    widens = float32_logits and hidden.dtype != wide
    with torch.autocast(hidden.device.type, enabled=False):
        for rows in chunks(len(hidden), len(weight) * (3 if widens else 1), hidden.is_cuda):
            logits = (wide_linear if widens else F.linear)(hidden[rows], weight, bias)
            dlogits = torch.empty_like(logits, dtype=hidden.dtype) if widens and upstream is not None else logits
            values[rows] = measure(logits, rows, None if upstream is None else upstream[rows], dlogits)
            if dhidden is not None:
                _add_product(dhidden[rows], dlogits, weight, 1 / lift)
            if dweight is not None:
                _add_product(dweight, dlogits.T, hidden[rows], 1 / lift)
            if dbias is not None:
                dbias += dlogits.sum(0, dtype=wide) / lift
            del logits, dlogits  # before the next chunk's are allocated
    return values, (dhidden, dweight, dbias)


def wide_linear(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """hidden weightᵀ + bias for [rows, width], with operands in the dtype of `hidden` and sums that stay in float32.

    A trained model's largest logits are often between 16 and 32, where bfloat16 has steps of 1/8. It has no gradient.
    """
    weight, bias = weight.to(hidden.dtype), None if bias is None else bias.to(hidden.dtype)
    with torch.autocast(hidden.device.type, enabled=False):
        if hidden.dtype.itemsize > 2:
            return F.linear(hidden, weight, bias)
        if hidden.is_cuda:
            logits = torch.mm(hidden, weight.T, out_dtype=torch.float32)
        else:  # which has no such product
            hidden, tokens = hidden.float(), ceil_div(WIDENED, weight.shape[1])
            logits = torch.cat([F.linear(hidden, part.float()) for part in weight.split(tokens)], 1)
    return logits if bias is None else logits.add_(bias)


def chunks(rows: int, vocabulary: int, on_gpu: bool) -> list[slice]:
    """Even chunks, in whole tiles of the matrix product."""
    count = max(ceil_div(rows * vocabulary, GPU_LOGITS if on_gpu else CPU_LOGITS), 1)
    size = 128 * max(ceil_div(rows, 128 * count), 1)
    return [slice(start, start + size) for start in range(0, rows, size)]


def scaled(gradients: Gradients, factor: Tensor, dtypes: tuple[torch.dtype, torch.dtype]) -> Gradients:
    """Those of `sweep` times the upstream gradient, in the dtypes of the hidden states and of the weight."""
    dhidden, dweight, dbias = gradients
    return (
        None if dhidden is None else _times(dhidden, factor.unsqueeze(-1), dtypes[0]),
        None if dweight is None else _times(dweight, factor, dtypes[1]),
        None if dbias is None else dbias * factor,
    )


def _times(gradient: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """The product, straight in `dtype`. A head's gradient in float32 can take a gigabyte."""
    return torch.mul(gradient, factor, out=torch.empty_like(gradient, dtype=dtype))


def _add_product(total: Tensor, a: Tensor, b: Tensor, alpha: float) -> None:
    """total += alpha · a b, with no rounding to the precision of a and b."""
    if total.dtype == a.dtype or not total.is_cuda:
        total.addmm_(widen(a), widen(b), alpha=alpha)
    elif torch.compiler.is_compiling():  # which takes no `out`
        total.add_(torch.mm(a, b, out_dtype=total.dtype), alpha=alpha)
    else:
        torch.addmm(total, a, b, out_dtype=total.dtype, alpha=alpha, out=total)
