"""The routed experts of a mixture: each token goes through the gated MLPs that it chose."""

from collections.abc import Callable

from torch import Tensor

from areno.ops.activation import Gate
from areno.ops.backend import use_triton_products
from areno.ops.checks import INTEGERS, check
from areno.ops.experts import reference
from areno.ops.experts.projection import Projection


def routed_mlp(
    x: Tensor, chosen: Tensor, shares: Tensor, gate_up: Projection, down: Projection,
    gate: Gate | Callable[[Tensor], Tensor],
) -> Tensor:  # fmt: skip
    """Σ_j shares[t, j] · down[e](gate(gate_up[e](x[t]))) with e = chosen[t, j], in the dtype of x.

    x is [tokens, width], and `chosen` and `shares` are [tokens, k]. A gate that is a function runs in PyTorch.
    """
    experts, width, inner = down.weight.shape
    check("x", x, ("tokens", width))
    check("chosen", chosen, (len(x), "k"), dtypes=INTEGERS, device=x.device)
    check("shares", shares, chosen.shape, device=x.device)
    if gate_up.weight.shape != (experts, 2 * inner, width):
        raise ValueError(f"gate_up: expected shape {[experts, 2 * inner, width]}, got {list(gate_up.weight.shape)}")
    bias = None
    if down.bias is not None:  # each token's mix of the biases is one small product
        mix = shares.new_zeros(len(x), experts).scatter_add(1, chosen.long(), shares)
        bias = mix.to(x.dtype) @ down.bias.to(x.dtype)
    arguments = x, chosen, shares, gate_up, down._replace(bias=None)
    if isinstance(gate, Gate) and use_triton_products(x):
        from areno.ops.experts.fused import fused_mlp

        y = fused_mlp(*arguments, gate)
    else:
        y = reference.routed_mlp(*arguments, gate)
    return y if bias is None else y + bias
