"""mHC in plain PyTorch: the definition of every op, and the path of devices without Triton.

X [..., n, C] holds a token's n streams. Mixing coefficients are float32, or float64 for float64 streams.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from areno.ops.backend import widen


class Mixing(NamedTuple):
    """The constants of a site."""

    eps: float = 1e-6
    norm_eps: float = 1e-6
    iters: int = 20
    post_mult: float = 2.0
    post_eps: float = 0.0


def expand(x: Tensor, n: int) -> Tensor:
    return torch.stack([widen(x)] * n, dim=-2).to(x.dtype)


def merge_norm_weight(fn: Tensor, w: Tensor) -> Tensor:
    return (widen(fn) * widen(w)).to(fn.dtype)


def project(X: Tensor, fn: Tensor, eps: float) -> Tensor:
    flat = widen(X).flatten(-2)
    with torch.autocast(X.device.type, enabled=False):
        return flat @ fn.to(flat.dtype).T * torch.rsqrt(flat.square().mean(-1, keepdim=True) + eps)


def head_mix(m: Tensor, scale: Tensor, base: Tensor, eps: float) -> Tensor:
    return torch.sigmoid(scale * widen(m) + base) + eps


def split_mixes(
    m: Tensor, scale: Tensor, base: Tensor, n: int, mixing: Mixing
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """pre, post and the logits of comb, as far as `scale` has an entry for them."""
    m, post, logits = widen(m), None, None
    pre = head_mix(m[..., :n], scale[0], base[:n], mixing.eps)
    if len(scale) > 1:
        post = mixing.post_mult * torch.sigmoid(scale[1] * m[..., n : 2 * n] + base[n : 2 * n]) + mixing.post_eps
    if len(scale) > 2:
        logits = (scale[2] * m[..., 2 * n :] + base[2 * n :]).unflatten(-1, (n, n))
    return pre, post, logits


def sinkhorn(logits: Tensor, iters: int, eps: float) -> Tensor:
    comb = widen(logits).softmax(-1) + eps
    comb = comb / (comb.sum(-2, keepdim=True) + eps)
    for _ in range(iters - 1):
        comb = comb / (comb.sum(-1, keepdim=True) + eps)
        comb = comb / (comb.sum(-2, keepdim=True) + eps)
    return comb


def apply_pre(X: Tensor, pre: Tensor) -> Tensor:
    return (pre.unsqueeze(-1) * widen(X)).sum(-2).to(X.dtype)


def mix(X: Tensor, comb: Tensor | None) -> Tensor:
    """The streams' own part of the write-back, Σᵢ comb[i, j] Xᵢ, not yet rounded."""
    X = widen(X)
    with torch.autocast(X.device.type, enabled=False):
        return X if comb is None else comb.to(X.dtype).mT @ X


def post(y: Tensor, X: Tensor, post: Tensor, comb: Tensor | None) -> Tensor:
    return torch.addcmul(mix(X, comb), post.unsqueeze(-1), y.unsqueeze(-2)).to(X.dtype)


def pre(
    X: Tensor, fn: Tensor, scale: Tensor, base: Tensor, mixing: Mixing
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    wide = widen(X)
    weights, post, logits = split_mixes(project(wide, fn, mixing.norm_eps), scale, base, X.shape[-2], mixing)
    comb = None if logits is None else sinkhorn(logits, mixing.iters, mixing.eps)
    return apply_pre(wide, weights).to(X.dtype), post, comb


def recompute(
    X: Tensor, pres: Sequence[Tensor], ys: Sequence[Tensor], posts: Sequence[Tensor], combs: Sequence[Tensor | None]
) -> tuple[list[Tensor], list[Tensor]]:
    streams = [X]
    for y, weights, comb in zip(ys, posts, combs, strict=True):
        streams.append(post(y, streams[-1], weights, comb))
    return [apply_pre(entering, weights) for entering, weights in zip(streams, pres, strict=False)], streams[1:]
