"""Rotary position embedding, alone or with what precedes it in an attention layer."""

from torch import Tensor

from areno.ops.backend import use_triton
from areno.ops.checks import check
from areno.ops.rotary import reference
from areno.ops.rotary.reference import HeadNorm, Heads


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """x cos + rotate_half(x) sin, on the first `rotated` values of each head.

    x is [..., heads, dim]. cos and sin are [..., rotated], as transformers' rotary modules give them, and broadcast
    over the leading dimensions of x.
    """
    return split_and_rope(x, cos, sin, kv_heads=0).q


def split_and_rope(
    qkv: Tensor, cos: Tensor, sin: Tensor, kv_heads: int, norm: HeadNorm | None = None, gated: bool = False
) -> Heads:
    """q, k and v from [..., heads + 2 kv_heads, dim], normalised by `norm`, and then q and k rotated.

    Where it is `gated`, each query head is followed by the gate of that head's output.
    """
    check("x", qkv, ("...", "heads", "dim"))
    check("cos", cos, ("...", "rotated"), device=qkv.device)
    check("sin", sin, cos.shape, device=qkv.device)
    rotated, dim = cos.shape[-1], qkv.shape[-1]
    if rotated % 2 or not 0 < rotated <= dim:
        raise ValueError(f"cos: expected an even last dimension up to {dim}, got {rotated}")
    leading = zip(reversed(cos.shape[:-1]), reversed(qkv.shape[:-2]), strict=False)
    if cos.ndim >= qkv.ndim or any(size not in (1, wanted) for size, wanted in leading):
        raise ValueError(
            f"cos: expected a shape that broadcasts to {[*qkv.shape[:-2], rotated]}, got {list(cos.shape)}"
        )
    # No model learns its tables, so their gradients are left to autograd.
    if not use_triton(qkv) or cos.requires_grad or sin.requires_grad:
        return reference.split_and_rope(qkv, cos, sin, kv_heads, norm, gated)
    from areno.ops.rotary.kernels import SplitAndRope

    return Heads(*SplitAndRope.apply(qkv, cos, sin, kv_heads, gated, *(norm or (None, None, 0.0, 0.0, False))))
