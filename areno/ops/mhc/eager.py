"""The passes of a site in PyTorch, so that devices without Triton also keep and rebuild their streams by blocks."""

import torch
from torch import Tensor

from areno.ops.backend import widen
from areno.ops.mhc import reference
from areno.ops.mhc.reference import Mixing

pre_forward = reference.pre
post_forward = reference.post
recompute = reference.recompute


def pre_backward(
    X: Tensor, saved: list[Tensor], mixing: Mixing, du: Tensor, dpost: Tensor, dcomb: Tensor, G: Tensor, needs_dfn: bool
) -> tuple[Tensor | None, ...]:
    """The gradients of X, fn, scale and base, by running the reference again."""
    streams, fn, scale, base = inputs = [x.detach().requires_grad_() for x in (widen(X), *saved[:3])]
    with torch.enable_grad():
        u, post, comb = reference.pre(streams, fn, scale, base, mixing)
        mixed = None if G is None else reference.mix(streams, comb)
    used = [(y, grad) for y, grad in ((u, du), (post, dpost), (comb, dcomb), (mixed, G)) if grad is not None]
    outputs, grads = zip(*used, strict=True)
    with torch.autocast(X.device.type, enabled=False):
        return torch.autograd.grad(outputs, inputs, grads)


def post_backward(G: Tensor, y: Tensor, post: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of y and post."""
    return (post.unsqueeze(-1) * G).sum(-2), (widen(G) * y.unsqueeze(-2)).sum(-1)
