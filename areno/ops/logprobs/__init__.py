"""Log-probabilities of chosen tokens, straight from the hidden states."""

import torch
from torch import Tensor

from areno.ops.backend import compute_dtype, rows_of
from areno.ops.checks import INTEGERS, check
from areno.ops.logprobs.chunked import LinearLogprobs


def linear_logprobs(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    *,
    bias: Tensor | None = None,
    scale: float = 1.0,
    softcap: float | None = None,
    summed: bool = False,
    float32_logits: bool = False,
    entropies: Tensor | None = None,
) -> Tensor:
    """log_softmax(z)[target], where z = softcap · tanh(scale · (hidden weightᵀ + bias) / softcap), without holding z.

    hidden is [..., width], weight [vocabulary, width] and targets [...]. The result is float32 [...], and 0 where the
    target is -100. `summed` gives the sum instead, which spares a head that trains one of its four products.
    `float32_logits` keeps the product from being rounded to the half precision of its operands. `entropies`, with a
    number for each target, is filled with those of the distributions, which get no gradient.
    """
    check("hidden", hidden, ("...", "width"))
    check("weight", weight, ("vocabulary", hidden.shape[-1]), device=hidden.device)
    check("bias", bias, weight.shape[:1], device=hidden.device)
    check("targets", targets, hidden.shape[:-1], dtypes=INTEGERS, device=hidden.device)
    check("entropies", entropies, (targets.numel(),), device=hidden.device)
    needs = tuple(x is not None and x.requires_grad and torch.is_grad_enabled() for x in (hidden, weight, bias))
    hidden = rows_of(hidden).to(compute_dtype(weight))
    options = scale, softcap, float32_logits, summed, needs, entropies
    logprobs = LinearLogprobs.apply(hidden, weight, bias, targets.flatten().contiguous(), *options)
    return logprobs if summed else logprobs.view(targets.shape)
