"""The short depthwise convolution in front of Mamba's scan."""

from torch import Tensor

from areno.ops.backend import use_triton
from areno.ops.checks import INTEGERS, check
from areno.ops.convolution import reference


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    seq_idx: Tensor | None = None,
    activation: str | None = "silu",
) -> Tensor:
    """y_t = silu(bias + Σ_k weight[:, k] x_(t - width + 1 + k)), each channel by itself.

    x and y are [batch, length, channels], weight is [channels, width]. A document starts wherever `seq_idx`
    [batch, length] changes, and sees zeros before it.
    """
    check("x", x, ("batch", "length", "channels"))
    check("weight", weight, (x.shape[2], "width"), device=x.device)
    check("bias", bias, x.shape[2:], device=x.device)
    check("seq_idx", seq_idx, x.shape[:2], dtypes=INTEGERS, device=x.device)
    if weight.shape[1] == 0:
        raise ValueError(f"weight: expected a width of 1 or more, got shape {list(weight.shape)}")
    if activation not in ("silu", None):
        raise ValueError(f"activation: expected 'silu' or None, got {activation!r}")
    if not use_triton(x) or x.numel() == 0:
        return reference.causal_conv1d(x, weight, bias, seq_idx, activation is not None)
    from areno.ops.convolution.kernels import CausalConvolution

    return CausalConvolution.apply(x, weight, bias, seq_idx, activation is not None)
