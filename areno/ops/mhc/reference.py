"""mHC in plain PyTorch: the definition of every op, and the path of devices without Triton.

X [..., n, C] holds a token's n streams. Mixing coefficients are float32, or float64 for float64 streams.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from areno.ops.backend import widen

Sections = tuple[Tensor, Tensor | None, Tensor | None]


class Mixing(NamedTuple):
    """The constants of a site."""

    eps: float = 1e-6
    norm_eps: float = 1e-6
    iters: int = 20
    post_mult: float = 2.0
    post_eps: float = 0.0


def without_autocast(x: Tensor) -> AbstractContextManager[Any]:
    """Autocast would round the coefficients in a product."""
    return nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False)


def expand(x: Tensor, n: int) -> Tensor:
    return torch.stack([widen(x)] * n, dim=-2).to(x.dtype)


def merge_norm_weight(fn: Tensor, w: Tensor) -> Tensor:
    return (widen(fn) * widen(w)).to(fn.dtype)


def inverse_rms(flat: Tensor, eps: float) -> Tensor:
    return torch.rsqrt(torch.linalg.vecdot(flat, flat).unsqueeze(-1) / flat.shape[-1] + eps)


def project(X: Tensor, fn: Tensor, eps: float) -> Tensor:
    flat = widen(X).flatten(-2)
    with without_autocast(X):
        return flat @ fn.to(flat.dtype).T * inverse_rms(flat, eps)


def head_mix(m: Tensor, scale: Tensor, base: Tensor, eps: float) -> Tensor:
    return torch.sigmoid(scale * widen(m) + base) + eps


def split_mixes(m: Tensor, scale: Tensor, base: Tensor, n: int, mixing: Mixing) -> Sections:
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


def coefficients(m: Tensor, scale: Tensor, base: Tensor, n: int, mixing: Mixing) -> Sections:
    """pre, post and comb."""
    pre, post, logits = split_mixes(m, scale, base, n, mixing)
    return pre, post, None if logits is None else sinkhorn(logits, mixing.iters, mixing.eps)


def apply_pre(X: Tensor, pre: Tensor) -> Tensor:
    wide = widen(X)
    with without_autocast(X):
        return (pre.to(wide.dtype).unsqueeze(-2) @ wide).sum(-2).to(X.dtype)  # not a view, as squeeze gives


def post(y: Tensor, X: Tensor, post: Tensor, comb: Tensor | None) -> Tensor:
    wide = widen(X)
    with without_autocast(X):
        mixed = wide if comb is None else comb.to(wide.dtype).mT @ wide
    return torch.addcmul(mixed, post.unsqueeze(-1), y.unsqueeze(-2)).to(X.dtype)


def recompute(
    X: Tensor, pres: Sequence[Tensor], ys: Sequence[Tensor], posts: Sequence[Tensor], combs: Sequence[Tensor | None]
) -> tuple[list[Tensor], list[Tensor]]:
    streams = [X]
    for y, weights, comb in zip(ys, posts, combs, strict=True):
        streams.append(post(y, streams[-1], weights, comb))
    return [apply_pre(entering, weights) for entering, weights in zip(streams, pres, strict=False)], streams[1:]
