"""RMS norm, with the residual add before it."""

from typing import overload

from torch import Tensor

from areno.ops.backend import use_triton
from areno.ops.checks import check
from areno.ops.norm import reference


@overload
def rms_norm(x: Tensor, weight: Tensor, eps: float = ..., *, offset: float = ..., residual: None = ...) -> Tensor: ...
@overload
def rms_norm(
    x: Tensor, weight: Tensor, eps: float = ..., *, offset: float = ..., residual: Tensor
) -> tuple[Tensor, Tensor]: ...
def rms_norm(
    x: Tensor, weight: Tensor, eps: float = 1e-6, *, offset: float = 0.0, residual: Tensor | None = None
) -> Tensor | tuple[Tensor, Tensor]:
    """x / sqrt(mean(x²) + eps) · (weight + offset), over the last dimension, in the dtype of x.

    x is [..., width] and weight [width]. With `residual`, like x, it normalises x + residual and returns that sum as
    well: (normalised, sum).
    """
    y, stream = rms_norm_of_stream(x, residual, weight, eps, offset)
    return y if residual is None else (y, stream)


def rms_norm_of_stream(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, offset: float
) -> tuple[Tensor, Tensor]:
    """(normalised, stream). Go on with `stream` in place of x, and the backward sums its two gradients for free."""
    check("x", x, ("...", "width"))
    check("weight", weight, x.shape[-1:], device=x.device)
    check("residual", residual, x.shape, device=x.device)
    if not use_triton(x):
        stream = x if residual is None else x + residual
        return reference.rms_norm(stream, weight, eps, offset), stream
    from areno.ops.norm.kernels import RMSNorm

    return RMSNorm.apply(x, residual, weight, eps, offset)


def closing_norm(x: Tensor, stream: Tensor, weight: Tensor, scalar: Tensor | None, eps: float, offset: float) -> Tensor:
    """(stream + norm(x)) · scalar: how a branch with a norm after it joins the residual stream. `scalar` is [1]."""
    if not use_triton(x) or weight.requires_grad or (scalar is not None and scalar.requires_grad):
        y = stream + rms_norm(x, weight, eps, offset=offset)
        return y if scalar is None else y * scalar.to(y.dtype)
    from areno.ops.norm.closing_kernels import ClosingNorm

    return ClosingNorm.apply(x, stream, weight, scalar, eps, offset)
