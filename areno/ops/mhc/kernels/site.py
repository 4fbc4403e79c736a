"""The passes of a site, as kernel launches. `areno.ops.mhc.eager` has the same in PyTorch."""

from torch import Tensor

from areno.ops.mhc.kernels.gradient import gradient
from areno.ops.mhc.kernels.mixes import mixes, mixes_backward
from areno.ops.mhc.kernels.project import project
from areno.ops.mhc.kernels.read import read
from areno.ops.mhc.kernels.write import recompute, write
from areno.ops.mhc.reference import Mixing

__all__ = ["post_backward", "post_forward", "pre_backward", "pre_forward", "recompute"]

post_forward = write


def pre_forward(X: Tensor, fn: Tensor, scale: Tensor, base: Tensor, mixing: Mixing) -> tuple[Tensor, ...]:
    """u, post, comb, then what the backward pass needs beside its arguments."""
    n, width = X.shape[-2], fn.shape[1]
    m, rstd, pre, post, comb = mixes(n, mixing, partials=project(X, fn), width=width, scale=scale, base=base)
    return read(X, weights=pre)[0], post, comb, m, rstd, pre


def pre_backward(
    X: Tensor, saved: list[Tensor], mixing: Mixing, du: Tensor, dpost: Tensor, dcomb: Tensor, G: Tensor, needs_dfn: bool
) -> tuple[Tensor | None, ...]:
    """The gradients of X, fn, scale and base. G is that of the mixed streams, and None if they went unused."""
    fn, scale, base, comb, m, rstd, pre = saved
    _, dpre, gram = read(X, v=du, G=None if comb is None else G)
    if gram is not None:
        dcomb = gram if dcomb is None else gram + dcomb
    dp, shrink, dscale, dbase = mixes_backward(
        X.shape[-2], mixing, m, scale=scale, base=base, grads=(dpre, dpost, dcomb), rstd=rstd, X=X
    )
    dX, dfn = gradient(
        X.shape, X.dtype, G=G, comb=comb, du=du, pre=pre, X=X, fn=fn, dp=dp, shrink=shrink, needs_dfn=needs_dfn
    )
    return dX, dfn, dscale, dbase


def post_backward(G: Tensor, y: Tensor, post: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of y and post."""
    return read(G, weights=post, v=y)[:2]
