"""Frozen projections with their LoRA adapters. The layers build these arguments, so they are not checked again."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from areno.ops.activation import Gate, activate_and_mul
from areno.ops.backend import rows_of, use_triton_products
from areno.ops.frozen import FrozenWeight
from areno.ops.frozen.dense import Dense
from areno.ops.lora.adapters import Adapter, are_alike, stack_adapters
from areno.ops.lora.linear import LoraLinear

LARGEST_FUSED_RANK = 64
"""Of gate and up together. Above it their sums no longer fit in the gate kernel's registers."""
MOST_DECODED_ROWS = 128
"""With more, a product no longer waits for its weights, and cuBLAS is the faster."""


class Projection(NamedTuple):
    """One linear layer, or siblings side by side."""

    weight: FrozenWeight
    adapters: tuple[Adapter, ...] = ()
    """One for each of the first siblings."""
    bias: Tensor | None = None
    unadapted: int = 0
    """The outputs of the other siblings."""


def lora_linear(x: Tensor, projection: Projection) -> Tensor:
    """[..., in] to [..., out], in the dtype of x."""
    if _is_decoding(x, projection):
        from areno.ops.lora.decoding_kernels import decoding_product

        weight, adapters, bias, _ = projection
        return decoding_product(rows_of(x), weight.parts, adapters, bias)[:, None]  # type: ignore[attr-defined]
    a, b = stack_adapters(projection.adapters, x.dtype) if projection.adapters else (None, None)
    if b is not None and projection.unadapted:
        b = F.pad(b, (0, 0, 0, projection.unadapted))
    y = LoraLinear.apply(rows_of(x), projection.weight, a, b)
    if projection.bias is not None:
        y = y + projection.bias.to(y.dtype)
    return y.unflatten(0, x.shape[:-1]) if x.ndim > 1 else y[0]


def lora_mlp(x: Tensor, gate_up: Projection, down: Projection, gate: Gate) -> Tensor:
    """down(gate(gate_up(x))), in the dtype of x."""
    fuses = use_triton_products(x) and _fusable(gate_up) and _fusable(down) and gate == Gate(gate.activation)
    if not fuses or _is_decoding(x, gate_up):
        return lora_linear(activate_and_mul(lora_linear(x, gate_up), gate), down)
    from areno.ops.lora.mlp import LoraDown, LoraGate

    (a1, b1), (a2, b2) = stack_adapters(gate_up.adapters, x.dtype), stack_adapters(down.adapters, x.dtype)
    h, t2 = LoraGate.apply(rows_of(x), gate_up.weight, a1, b1, a2, gate.activation)
    y = LoraDown.apply(h, t2, down.weight, b2)
    return y.view(*x.shape[:-1], y.shape[-1])


def _fusable(projection: Projection) -> bool:
    rank = sum([len(adapter.a) for adapter in projection.adapters])
    return projection.bias is None and not projection.unadapted and 0 < rank <= LARGEST_FUSED_RANK


def _is_decoding(x: Tensor, projection: Projection) -> bool:
    """Whether x is one token for each of a few rows, without a gradient, and the kernel for that takes the weights."""
    weight, adapters = projection.weight, projection.adapters
    if torch.is_grad_enabled() or torch.compiler.is_compiling() or x.shape[1:-1] != (1,):
        return False
    if not isinstance(weight, Dense) or len(adapters) != len(weight.parts) or not are_alike(adapters):
        return False
    is_small = 0 < len(x) <= MOST_DECODED_ROWS and len(adapters[0].a) <= LARGEST_FUSED_RANK
    return is_small and all(part.dtype == x.dtype for part in weight.parts) and use_triton_products(x)
