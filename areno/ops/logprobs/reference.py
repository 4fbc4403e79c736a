"""From a chunk of logits to log-probabilities or divergences, and their gradient, in plain PyTorch."""

import math
from typing import Literal

import torch
from torch import Tensor

from areno.ops.backend import widen

IGNORED = -100

Kind = Literal["forward", "reverse", "jsd"]
"""KL(teacher ‖ student), KL(student ‖ teacher), or the mean of the two models' KL from their even mixture."""
Cap = tuple[float, float | None]
"""The factor on the logits, and their soft cap."""


def capped(logits: Tensor, scale: float, softcap: float | None) -> Tensor:
    z = widen(logits) * scale if scale != 1 else widen(logits)
    return z if softcap is None else torch.tanh(z / softcap) * softcap


def pick(
    logits: Tensor, targets: Tensor, scale: float, softcap: float | None, upstream: Tensor | None, dlogits: Tensor
) -> Tensor:
    """The log-probability of each target. With `upstream` [rows], `dlogits` gets the gradient. It may be `logits`."""
    z = capped(logits, scale, softcap)
    kept, index = targets != IGNORED, targets.masked_fill(targets == IGNORED, 0).long()[:, None]
    distribution = z.log_softmax(-1)
    logprobs = distribution.gather(1, index)
    if upstream is not None:
        gradient = distribution.exp_().scatter_(1, index, logprobs.expm1())
        if softcap is not None:
            gradient *= 1 - (z / softcap).square()
        torch.mul(gradient, (-scale * upstream * kept)[:, None], out=dlogits)
    return logprobs[:, 0].masked_fill(~kept, 0)


def entropy(logits: Tensor, scale: float = 1.0, softcap: float | None = None) -> Tensor:
    logprobs = capped(logits, scale, softcap).log_softmax(-1)
    return -(logprobs.exp() * logprobs).sum(-1)


def divergence(student: Tensor, teacher: Tensor, kind: Kind) -> Tensor:
    """[rows], from two models' logits, over the tokens that both have."""

    def kl(first: Tensor, second: Tensor) -> Tensor:
        return (first.exp() * (first - second)).sum(-1)

    shared = min(student.shape[-1], teacher.shape[-1])
    student, teacher = student[:, :shared].log_softmax(-1), teacher[:, :shared].log_softmax(-1)
    if kind == "jsd":
        mixture = torch.logaddexp(student, teacher) - math.log(2)
        return (kl(student, mixture) + kl(teacher, mixture)) / 2
    return kl(teacher, student) if kind == "forward" else kl(student, teacher)


def compare(
    logits: Tensor, taught: Tensor, targets: Tensor, kind: Kind, cap: Cap, teacher_cap: Cap, upstream: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Each row's divergence, and its target's log-probability. With `upstream`, `logits` gets the former's gradient."""
    logprobs, leaf = pick(logits, targets, *cap, None, logits), logits.detach().requires_grad_(upstream is not None)
    with torch.enable_grad():
        divergences = divergence(capped(leaf, *cap), capped(taught, *teacher_cap), kind) * (targets != IGNORED)
    if upstream is not None:
        logits.copy_(torch.autograd.grad(divergences, leaf, upstream)[0])
    return divergences.detach(), logprobs
