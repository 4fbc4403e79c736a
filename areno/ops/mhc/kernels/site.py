"""The passes of a site, as kernel launches. `areno.ops.mhc.eager` has the same in PyTorch.

Some passes read the streams twice, because pre's weights and their gradient each need a token's whole row before the
pass that uses them. With four streams in bfloat16, a site thus moves 92 C bytes a token, where the least is 74 C.
"""

from torch import Tensor

from areno.ops.mhc.kernels.gradient import gradient
from areno.ops.mhc.kernels.mixes import mixes, mixes_backward, scale_and_base
from areno.ops.mhc.kernels.project import project
from areno.ops.mhc.kernels.read import read
from areno.ops.mhc.kernels.totals import totals
from areno.ops.mhc.kernels.write import recompute, write
from areno.ops.mhc.reference import Mixing

__all__ = ["post_backward", "post_forward", "pre_backward", "pre_forward", "recompute"]

post_forward = write


def pre_forward(X: Tensor, fn: Tensor, scale: Tensor, base: Tensor, mixing: Mixing) -> tuple[Tensor, ...]:
    """u, post, comb, then what the backward pass needs beside its arguments."""
    m, rstd, pre, post, comb = mixes(X.shape[-2], mixing, partials=project(X, fn), fn=fn, scale=scale, base=base)
    return read(X, weights=pre)[0], post, comb, m, rstd, pre


def pre_backward(
    X: Tensor, saved: list[Tensor], mixing: Mixing, du: Tensor, dpost: Tensor, dcomb: Tensor, G: Tensor, trained: bool
) -> tuple[Tensor | None, ...]:
    """The gradients of X and, if `trained`, of fn, scale and base. G is that of the mixed streams, or None."""
    fn, scale, base, comb, m, rstd, pre = saved
    _, dpre, gram = read(X, v=du, G=None if comb is None else G)
    if gram is not None:
        dcomb = gram if dcomb is None else gram + dcomb
    dp, shrink, mix_shares = mixes_backward(
        X.shape[-2], mixing, m, scale=scale, base=base, grads=(dpre, dpost, dcomb), rstd=rstd, X=X
    )
    dX, fn_shares = gradient(
        X.shape, X.dtype, G=G, comb=comb, du=du, pre=pre, X=X, fn=fn, dp=dp, shrink=shrink, needs_dfn=trained
    )
    if fn_shares is None:
        return dX, None, None, None
    dfn, dmix = totals(fn_shares, mix_shares)
    return dX, dfn, *scale_and_base(dmix, scale)


def post_backward(G: Tensor, y: Tensor, post: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of y and post."""
    return read(G, weights=post, v=y)[:2]
