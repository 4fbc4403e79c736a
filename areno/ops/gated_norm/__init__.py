"""The gated RMS norm after Mamba-2's scan and the delta rule."""

from torch import Tensor

from areno.ops.backend import use_triton
from areno.ops.checks import check
from areno.ops.gated_norm import reference
from areno.ops.gated_norm.reference import Norm


def gated_rms_norm(
    x: Tensor,
    gate: Tensor,
    weight: Tensor | None,
    eps: float = 1e-6,
    *,
    group_size: int | None = None,
    norm_before_gate: bool = False,
) -> Tensor:
    """norm(x · silu(gate)) · weight, or with `norm_before_gate` norm(x) · weight · silu(gate), in the dtype of x.

    The norm divides every `group_size` neighbours in the last dimension (by default, all) by their RMS. Without a
    weight there is no norm either, and the result is x · silu(gate). x and gate are [..., width], and weight [width].
    """
    check("x", x, ("...", "width"))
    check("gate", gate, x.shape, device=x.device)
    check("weight", weight, x.shape[-1:], device=x.device)
    if group_size is not None and (group_size < 1 or x.shape[-1] % group_size):
        raise ValueError(f"group_size: expected a divisor of the width {x.shape[-1]}, got {group_size}")
    return apply_gated_norm(x, gate, weight, Norm(eps, group_size or max(x.shape[-1], 1), norm_before_gate))


def apply_gated_norm(x: Tensor, gate: Tensor, weight: Tensor | None, norm: Norm) -> Tensor:
    """The same for the layers, with either kind of gate. The weight may be one group long, and serve them all."""
    if not use_triton(x) or x.numel() == 0:
        return reference.gated_rms_norm(x, gate, weight, norm)
    from areno.ops.gated_norm.kernels import GatedNorm

    return GatedNorm.apply(x, gate, weight, norm)
