"""Autograd for each stage on its own, over the kernels that the fused site launches."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from areno.ops.mhc.kernels.gradient import gradient
from areno.ops.mhc.kernels.mixes import mixes, mixes_backward, scale_and_base
from areno.ops.mhc.kernels.norm_weight import norm_weight
from areno.ops.mhc.kernels.project import project
from areno.ops.mhc.kernels.read import read
from areno.ops.mhc.kernels.sinkhorn import sinkhorn
from areno.ops.mhc.kernels.write import write
from areno.ops.mhc.reference import Mixing

Gradients = tuple[Tensor | None, ...]


def _ones(shape: torch.Size, device: torch.device) -> Tensor:
    return torch.ones(shape[:-1], dtype=torch.float32, device=device)


class Expand(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, n: int) -> Tensor:
        shape = torch.Size((*x.shape[:-1], n, x.shape[-1]))
        return gradient(shape, x.dtype, du=x, pre=_ones(shape, x.device))[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, G: Tensor) -> Gradients:
        return read(G.contiguous(), weights=_ones(G.shape, G.device))[0], None


class MergeNormWeight(Function):
    @staticmethod
    def forward(ctx: Any, fn: Tensor, w: Tensor) -> Tensor:
        ctx.save_for_backward(fn, w)
        return norm_weight(fn, w)[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        fn, w = ctx.saved_tensors
        return norm_weight(fn, w, grad.contiguous())


class Project(Function):
    @staticmethod
    def forward(ctx: Any, X: Tensor, fn: Tensor, eps: float) -> Tensor:
        m, rstd, *_ = mixes(1, Mixing(norm_eps=eps), partials=project(X, fn), fn=fn)
        ctx.save_for_backward(X, fn, m, rstd)
        return m

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dm: Tensor) -> Gradients:
        X, fn, m, rstd = ctx.saved_tensors
        dp, shrink, _ = mixes_backward(1, Mixing(), m, dm=dm.contiguous(), rstd=rstd, X=X)
        dX, shares = gradient(X.shape, X.dtype, X=X, fn=fn, dp=dp, shrink=shrink, needs_dfn=ctx.needs_input_grad[1])
        return dX, None if shares is None else shares.sum(0), None


class SplitMixes(Function):
    @staticmethod
    def forward(ctx: Any, m: Tensor, scale: Tensor, base: Tensor, n: int, mixing: Mixing) -> tuple[Tensor, ...]:
        ctx.save_for_backward(m, scale, base)
        ctx.n, ctx.mixing = n, mixing
        return mixes(n, mixing, m=m, scale=scale, base=base)[2:]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> Gradients:
        m, scale, base = ctx.saved_tensors
        dpre, dpost, dlogits = (grad if grad is None else grad.contiguous() for grad in grads)
        dm, _, shares = mixes_backward(ctx.n, ctx.mixing, m, scale=scale, base=base, grads=(dpre, dpost, dlogits))
        return dm[..., : m.shape[-1]], *scale_and_base(shares.sum(1), scale), None, None


class Sinkhorn(Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, iters: int, eps: float) -> Tensor:
        ctx.save_for_backward(logits)
        ctx.iters, ctx.eps = iters, eps
        return sinkhorn(logits, iters, eps)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        return sinkhorn(ctx.saved_tensors[0], ctx.iters, ctx.eps, grad.contiguous()), None, None


class ApplyPre(Function):
    @staticmethod
    def forward(ctx: Any, X: Tensor, pre: Tensor) -> Tensor:
        ctx.save_for_backward(X if ctx.needs_input_grad[1] else None, pre)
        ctx.shape = X.shape
        return read(X, weights=pre)[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, du: Tensor) -> Gradients:
        (X, pre), du = ctx.saved_tensors, du.contiguous()
        return gradient(ctx.shape, du.dtype, du=du, pre=pre)[0], None if X is None else read(X, v=du)[1]


class Post(Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, X: Tensor, post: Tensor, comb: Tensor | None) -> Tensor:
        ctx.save_for_backward(y, None if comb is None else X, post, comb)
        return write(y, X, post, comb)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, G: Tensor) -> Gradients:
        (y, X, post, comb), G = ctx.saved_tensors, G.contiguous()
        dy, dpost, _ = read(G, weights=post, v=y)
        if comb is None:
            return dy, G, dpost, None
        return dy, gradient(G.shape, G.dtype, G=G, comb=comb)[0], dpost, read(X, G=G)[2]
