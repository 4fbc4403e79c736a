"""A site, `pre` and `post` around a sublayer, as two linked autograd nodes.

Left to itself, autograd would take one gradient of X from each node and add them: four more passes over the largest
tensor of the model. So `Pre` has a further output, `mixed`, which stands for Σᵢ comb[i, j] Xᵢ and holds no memory, and
`Post` is post · y + mixed. The gradient of the new streams thus reaches `Pre` as it is, and dX is written once.

Only `Pre` then needs X. If X came from a `Post`, it need not even be kept: the nodes before it hold all that it was
made from, back to the nearest site that kept its streams.
"""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from areno import compat
from areno.ops.mhc.reference import Mixing


class Pre(torch.autograd.Function):
    """(u, post, comb, mixed). `passes` is `eager` or `kernels.site`; `source` is the `Post` to rebuild X from."""

    @staticmethod
    def forward(
        ctx: Any, X: Tensor, fn: Tensor, scale: Tensor, base: Tensor, mixing: Mixing, passes: ModuleType, source: Any
    ) -> tuple[Tensor, ...]:
        u, post, comb, *rest = passes.pre_forward(X, fn, scale, base, mixing)
        ctx.save_for_backward(X if source is None else None, fn, scale, base, comb, *rest)
        ctx.set_materialize_grads(False)
        ctx.mixing, ctx.passes, ctx.source, ctx.rebuilt = mixing, passes, source, None
        return u, post, comb, X.new_empty(()).expand(X.shape)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        X, *saved = ctx.saved_tensors
        if X is None:
            X = _rebuild(ctx)
        du, dpost, dcomb, G = (grad if grad is None else grad.contiguous() for grad in grads)
        lead, sections = X.shape[:-1], len(saved[1])
        if du is None:
            du = torch.zeros_like(X[..., 0, :]).contiguous()
        if dpost is None and sections > 1:
            dpost = X.new_zeros(lead, dtype=torch.float32)
        if dcomb is None and G is None and sections > 2:
            dcomb = X.new_zeros((*lead, lead[-1]), dtype=torch.float32)
        found = ctx.passes.pre_backward(X, saved, ctx.mixing, du, dpost, dcomb, G, any(ctx.needs_input_grad[1:4]))
        return *found, None, None, None


class Post(torch.autograd.Function):
    """post · y + mixed. The value of `mixed` comes from `factors`, X and comb, which autograd does not see."""

    @staticmethod
    def forward(
        ctx: Any, y: Tensor, post: Tensor, mixed: Tensor, factors: tuple[Tensor, Tensor | None], site: Any
    ) -> Tensor:
        ctx.save_for_backward(y, post)
        ctx.site, ctx.is_checkpointed = site, compat.is_checkpointing()
        X, comb = factors
        return site.passes.post_forward(y, X, post, comb)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, G: Tensor) -> tuple[Tensor | None, ...]:
        G = G.contiguous()
        return *ctx.site.passes.post_backward(G, *ctx.saved_tensors), G, None, None


def source_of(X: Tensor) -> Any:
    """The `Post` that X can be rebuilt from, or None."""
    # Activation checkpointing hands each saved tensor out once, and keeps less than blocks would anyway.
    source: Any = X.grad_fn
    return source if compat.was_made_by(X, Post) and not (source.is_checkpointed or compat.is_checkpointing()) else None


def _rebuild(site: Any) -> Tensor:
    """The streams that entered `site`. Those of the earlier sites in its block are left with them, for their turn."""
    if site.rebuilt is None:
        chain, steps, X, current = [], [], None, site
        while X is None:
            chain.append(current)
            y, post = current.source.saved_tensors
            current = current.source.site
            kept, _, _, _, comb, *_ = current.saved_tensors
            steps.append((y, post, comb))
            X = current.rebuilt if kept is None else kept
        _, streams = site.passes.recompute(X, (), *zip(*reversed(steps), strict=True))
        for later, rebuilt in zip(reversed(chain), streams, strict=True):
            later.rebuilt = rebuilt
    X, site.rebuilt = site.rebuilt, None
    return X
