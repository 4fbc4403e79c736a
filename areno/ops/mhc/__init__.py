"""Manifold-constrained hyper-connections (mHC): a residual of n streams, mixed at every sublayer.

    u, weights, comb = mhc.pre(X, fn, scale, base)
    X = mhc.post(sublayer(u), X, weights, comb)

X is [..., n, C]. A site's parameters are fn [n(n+2), nC], scale [3] and base [n(n+2)]. Mixing coefficients are
float32 (float64 for float64 streams). The kernels take n = 2, 4 or 8, and any C.
"""

import math
import weakref
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from areno import compat
from areno.ops.backend import use_triton, use_triton_products
from areno.ops.checks import check
from areno.ops.mhc import eager, reference, site
from areno.ops.mhc.reference import Mixing

__all__ = [
    "STREAM_COUNTS",
    "apply_pre",
    "expand",
    "head_mix",
    "merge_norm_weight",
    "post",
    "pre",
    "project",
    "recompute",
    "sinkhorn",
    "split_mixes",
]

STREAM_COUNTS = (2, 4, 8)


def expand(x: Tensor, n: int) -> Tensor:
    """n copies of x [..., C], as streams [..., n, C]."""
    check("x", x, ("...", "C"))
    _check_count("n", n)
    return _stages().Expand.apply(x.contiguous(), n) if use_triton(x) else reference.expand(x, n)


def merge_norm_weight(fn: Tensor, w: Tensor) -> Tensor:
    """fn [rows, nC] with the norm's weight w [nC] folded in, column by column."""
    check("fn", fn, ("rows", "nC"))
    check("w", w, fn.shape[1:], device=fn.device)
    if use_triton(fn):
        return _stages().MergeNormWeight.apply(fn.contiguous(), w.contiguous())
    return reference.merge_norm_weight(fn, w)


def project(X: Tensor, fn: Tensor, eps: float = 1e-6) -> Tensor:
    """m [..., rows] = (vec X · fnᵀ) / sqrt(mean(vec X²) + eps)."""
    n, width = _check_streams(X)
    check("fn", fn, ("rows", n * width), device=X.device)
    if use_triton_products(X):
        return _stages().Project.apply(X.contiguous(), fn.contiguous(), eps)
    return reference.project(X, fn, eps)


def split_mixes(
    m: Tensor, scale: Tensor, base: Tensor, eps: float = 1e-6, post_mult: float = 2.0
) -> tuple[Tensor, Tensor, Tensor]:
    """pre [..., n], post [..., n] and the logits of comb [..., n, n], from m [..., n(n+2)].

    With z = scale · m + base, and one entry of `scale` for each of the three: σ(z) + eps, post_mult · σ(z) and z.
    """
    check("m", m, ("...", "n(n+2)"))
    n = math.isqrt(m.shape[-1] + 1) - 1
    if n not in STREAM_COUNTS or n * (n + 2) != m.shape[-1]:
        raise ValueError(f"m: expected n(n+2) mixes a token, for n in {STREAM_COUNTS}, got {m.shape[-1]}")
    check("scale", scale, (3,), device=m.device)
    return _split(m, scale, base, n, Mixing(eps, iters=0, post_mult=post_mult))


def head_mix(m: Tensor, scale: Tensor, base: Tensor, eps: float = 1e-6) -> Tensor:
    """The weights [..., n] of the final collapse: σ(scale · m + base) + eps, for scale [1] and base [n]."""
    check("m", m, ("...", "n"))
    _check_count("m", m.shape[-1])
    check("scale", scale, (1,) if getattr(scale, "ndim", 1) else (), device=m.device)
    return _split(m, scale.reshape(1), base, m.shape[-1], Mixing(eps, iters=0))[0]


def sinkhorn(logits: Tensor, iters: int = 20, eps: float = 1e-6) -> Tensor:
    """A nearly doubly stochastic matrix from logits [..., n, n].

    A row softmax plus eps is divided by its column sums, then `iters` − 1 times by row and by column sums; eps is added
    to each sum. The gradient is that of these iterations, not of their limit.
    """
    n, _ = _check_streams(logits, "logits")
    check("logits", logits, ("...", n, n))
    _check_iters(iters)
    if use_triton(logits):
        return _stages().Sinkhorn.apply(logits.contiguous(), iters, eps)
    return reference.sinkhorn(logits, iters, eps)


def apply_pre(X: Tensor, pre: Tensor) -> Tensor:
    """The sublayer's input u [..., C] = Σᵢ preᵢ Xᵢ."""
    _check_streams(X)
    check("pre", pre, X.shape[:-1], device=X.device)
    if use_triton(X):
        return _stages().ApplyPre.apply(X.contiguous(), pre.float().contiguous())
    return reference.apply_pre(X, pre)


def pre(
    X: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    *,
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-6,
    eps: float = 1e-6,
    iters: int = 20,
    post_mult: float = 2.0,
    post_eps: float = 0.0,
    keep: bool = True,
) -> tuple[Tensor, Tensor, Tensor]:
    """(u, post, comb): `project`, `split_mixes`, `sinkhorn` and `apply_pre`, fused. `post_eps` is added to post.

    With scale [2] and 2n rows of fn, comb is None. With scale [1] and n rows, post is None too: the final collapse.

    With `keep=False`, streams that `post` made are not kept for the backward pass, but rebuilt there by `recompute`,
    from the nearest site that kept its own.
    """
    n, width = _check_streams(X)
    check("scale", scale, ("sections",), device=X.device)
    rows = {1: n, 2: 2 * n, 3: n * (n + 2)}.get(scale.shape[0])
    if rows is None:
        raise ValueError(f"scale: expected shape [3], [2] or [1], got {list(scale.shape)}")
    check("fn", fn, (rows, n * width), device=X.device)
    check("base", base, (rows,), device=X.device)
    _check_iters(iters)
    if norm_weight is not None:
        fn = merge_norm_weight(fn, norm_weight)

    mixing, passes, compiling = (
        Mixing(eps, norm_eps, iters, post_mult, post_eps),
        _passes(X),
        torch.compiler.is_compiling(),
    )
    if compiling and passes is eager:
        return eager.pre_forward(X, fn, scale, base, mixing)[:3]  # type: ignore[return-value]
    source = None if keep or compiling else site.source_of(X)
    u, weights, comb, mixed = site.Pre.apply(
        X.contiguous(), fn.contiguous(), scale.contiguous(), base.contiguous(), mixing, passes, source
    )
    if not compiling and weights is not None and mixed.requires_grad:
        # By this, `post` knows the site's own tensors.
        weights.areno_site = weakref.ref(X), compat.version_of(X), comb, mixed
    return u, weights, comb


def post(y: Tensor, X: Tensor, post: Tensor, comb: Tensor | None) -> Tensor:
    """The streams after a sublayer gave y [..., C]: X'ⱼ = postⱼ y + Σᵢ comb[i, j] Xᵢ. No comb stands for the identity.

    Given the very X that `pre` took and the post and comb it returned, the two share one backward pass over X, in
    which the gradient of comb never leaves the kernels.
    """
    _check_streams(X)
    _check_site(X, y, post, comb)
    if not torch.compiler.is_compiling() and hasattr(post, "areno_site"):
        entered, version, made, mixed = post.areno_site
        unchanged = compat.version_of(X) == version and (comb is None or compat.version_of(comb) == 0)
        if entered() is X and made is comb and unchanged:
            return site.Post.apply(y.contiguous(), post, mixed, (X.contiguous(), comb), mixed.grad_fn)
    if use_triton(X):
        return _stages().Post.apply(y.contiguous(), X.contiguous(), *_coefficients([post, comb]))
    return reference.post(y, X, post, comb)


@torch.no_grad()
def recompute(
    X0: Tensor, pres: Sequence[Tensor], ys: Sequence[Tensor], posts: Sequence[Tensor], combs: Sequence[Tensor | None]
) -> tuple[list[Tensor], list[Tensor]]:
    """Replay a run of sites from the streams X0 in one launch: (each site's input, the streams after each site).

    X0 is [..., n, C], and for each site pre and post are [..., n], y [..., C] and comb [..., n, n].
    Forward only. With `pres` empty, no inputs are made.
    """
    _check_streams(X0, "X0")
    if not 0 < len(ys) == len(posts) == len(combs) or len(pres) not in (0, len(ys)):
        counts = f"{len(ys)}, {len(posts)}, {len(combs)} and {len(pres)}"
        raise ValueError(f"ys, posts, combs and pres: expected one of each for every site, got {counts}")
    for weights in pres:
        check("pres", weights, X0.shape[:-1], device=X0.device)
    for y, weights, comb in zip(ys, posts, combs, strict=True):
        _check_site(X0, y, weights, comb)
    if use_triton_products(X0):
        X0, ys = X0.contiguous(), [y.contiguous() for y in ys]
        pres, posts, combs = _coefficients(pres), _coefficients(posts), _coefficients(combs)
    return _passes(X0).recompute(X0, pres, ys, posts, combs)


def _split(m: Tensor, scale: Tensor, base: Tensor, n: int, mixing: Mixing) -> Any:
    check("base", base, m.shape[-1:], device=m.device)
    if use_triton(m):
        return _stages().SplitMixes.apply(m.float().contiguous(), scale.contiguous(), base.contiguous(), n, mixing)
    return reference.split_mixes(m, scale, base, n, mixing)


def _stages() -> ModuleType:
    from areno.ops.mhc import stages

    return stages


def _passes(X: Tensor) -> ModuleType:
    if not use_triton_products(X):
        return eager
    from areno.ops.mhc.kernels import site

    return site


def _coefficients(tensors: Sequence[Tensor | None]) -> list[Any]:
    return [x if x is None else x.float().contiguous() for x in tensors]


def _check_count(name: str, n: int) -> None:
    if n not in STREAM_COUNTS:
        raise ValueError(f"{name}: expected 2, 4 or 8 streams, got {n}")


def _check_iters(iters: int) -> None:
    if iters < 1:
        raise ValueError(f"iters: expected at least 1, got {iters}")


def _check_streams(X: Tensor, name: str = "X") -> tuple[int, int]:
    check(name, X, ("...", "n", "C"))
    n, width = X.shape[-2:]
    _check_count(name, n)
    return n, width


def _check_site(X: Tensor, y: Tensor, post: Tensor, comb: Tensor | None) -> None:
    *lead, n, width = X.shape
    check("y", y, (*lead, width), device=X.device)
    check("post", post, (*lead, n), device=X.device)
    check("comb", comb, (*lead, n, n), device=X.device)
