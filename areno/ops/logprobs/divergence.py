"""The divergence between a student's and a teacher's next-token distributions, without the full logits of either.

Both heads are applied to a chunk of rows at a time. Only the sum over the rows is given, so the student's gradients
are formed while the chunk's logits are at hand, and the backward pass only scales them.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from areno.ops.backend import compute_dtype, use_triton, widen
from areno.ops.logprobs import reference
from areno.ops.logprobs.chunked import Needs, scaled, sweep
from areno.ops.logprobs.reference import Kind


class Predictions(NamedTuple):
    """A frozen model's logits for N rows, yet to be formed: softcap · tanh(scale · head(states) / softcap)."""

    states: Tensor
    """[N, width]"""
    head: Callable[[Tensor], Tensor]
    vocabulary: int
    scale: float = 1.0
    softcap: float | None = None


def linear_divergence(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    teacher: Predictions,
    kind: Kind,
    *,
    bias: Tensor | None = None,
    scale: float = 1.0,
    softcap: float | None = None,
) -> tuple[Tensor, Tensor]:
    """The divergence, summed over the rows whose target is not -100, and each target's log-probability [N].

    hidden is [N, width], and the student's other arguments are those of `linear_logprobs`. The log-probabilities have
    no gradient. Heads are padded to different sizes, so both distributions are over the tokens that both heads have.
    """
    if len(weight) > teacher.vocabulary:
        weight, bias = weight[: teacher.vocabulary], None if bias is None else bias[: teacher.vocabulary]
    needs = tuple(x is not None and x.requires_grad and torch.is_grad_enabled() for x in (hidden, weight, bias))
    hidden = hidden.to(compute_dtype(weight))
    return _Divergence.apply(hidden, weight, bias, targets.contiguous(), teacher, kind, scale, softcap, needs)


class _Divergence(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor,
        teacher: Predictions, kind: Kind, scale: float, softcap: float | None, needs: Needs,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        compare = reference.compare
        if use_triton(hidden):
            from areno.ops.logprobs.divergence_kernels import compare

        ones = widen(hidden.new_ones(len(hidden)))
        logprobs, caps = torch.empty_like(ones), ((scale, softcap), (teacher.scale, teacher.softcap))

        def measure(logits: Tensor, rows: slice, upstream: Tensor | None, _: Tensor) -> Tensor:
            taught = teacher.head(teacher.states[rows])[:, : len(weight)]
            divergences, logprobs[rows] = compare(logits, taught, targets[rows], kind, *caps, upstream)
            return divergences

        divergences, gradients = sweep(hidden, weight, bias, measure, scale, ones if any(needs) else None, needs)
        ctx.dtypes = hidden.dtype, weight.dtype
        ctx.save_for_backward(*gradients)
        ctx.mark_non_differentiable(logprobs)
        return divergences.sum(), logprobs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        return *scaled(ctx.saved_tensors, upstream, ctx.dtypes), *[None] * 6
