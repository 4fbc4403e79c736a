"""The passes of a site in PyTorch, so that devices without Triton also keep and rebuild their streams by blocks.

Autograd differentiates the few numbers a token between the projection and the coefficients. The passes over the
streams are written out, as they are in the kernels: autograd would make a temporary of their size for every term.
"""

import torch
from torch import Tensor

from areno.ops.backend import widen
from areno.ops.mhc import reference
from areno.ops.mhc.reference import Mixing, without_autocast

post_forward = reference.post
recompute = reference.recompute


def pre_forward(X: Tensor, fn: Tensor, scale: Tensor, base: Tensor, mixing: Mixing) -> tuple[Tensor | None, ...]:
    """u, post, comb, then what the backward pass needs beside its arguments."""
    m = reference.project(X, fn, mixing.norm_eps)
    pre, post, comb = reference.coefficients(m, scale, base, X.shape[-2], mixing)
    return reference.apply_pre(X, pre), post, comb, m


def pre_backward(
    X: Tensor, saved: list[Tensor], mixing: Mixing, du: Tensor, dpost: Tensor, dcomb: Tensor, G: Tensor, trained: bool
) -> tuple[Tensor | None, ...]:
    """The gradients of X, fn, scale and base. G is that of the mixed streams, and None if they went unused."""
    fn, scale, base, _, m = saved
    X, du, small = widen(X), widen(du), [x.detach().requires_grad_() for x in (m, scale, base)]
    with without_autocast(X):
        with torch.enable_grad():
            pre, post, comb = reference.coefficients(small[0], small[1], small[2], X.shape[-2], mixing)
        dX = torch.zeros_like(X) if G is None else G.to(X.dtype, copy=comb is None)
        if G is not None and comb is not None:
            dcomb, dX = X @ dX.mT + (0 if dcomb is None else dcomb), comb @ dX
        made = [x for x in (pre, post, comb) if x is not None]
        dpre = (du.unsqueeze(-2) @ X.mT).squeeze(-2)
        dm, dscale, dbase = torch.autograd.grad(made, small, [dpre, dpost, dcomb][: len(made)])

        flat, rows = X.reshape(-1, fn.shape[1]), len(fn)
        rstd, dm = reference.inverse_rms(flat, mixing.norm_eps), dm.reshape(-1, rows)
        dp, shrink = dm * rstd, (dm * m.view(-1, rows)).sum(-1, keepdim=True) * rstd.square() / flat.shape[1]
        dX.addcmul_(pre.unsqueeze(-1), du.unsqueeze(-2))
        dX.view(flat.shape).addmm_(dp, fn.to(dp.dtype)).addcmul_(shrink, flat, value=-1)
        return dX, dp.T @ flat if trained else None, dscale, dbase


def post_backward(G: Tensor, y: Tensor, post: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of y and post."""
    G = widen(G)
    with without_autocast(G):
        return reference.apply_pre(G, post), (y.to(G.dtype).unsqueeze(-2) @ G.mT).squeeze(-2)
