"""Linear layers, plain, quantized or under PEFT's LoRA, read as the tensors that the ops take."""

from collections.abc import Sequence
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn

from areno.layers.fp8 import Fp8Linear
from areno.layers.role import can_bypass
from areno.ops.activation import Gate, activate_and_mul
from areno.ops.backend import compute_dtype, rows_of, use_triton
from areno.ops.frozen import FrozenWeight
from areno.ops.frozen.dense import Dense, lay_side_by_side, stacked
from areno.ops.frozen.fp8 import Fp8
from areno.ops.frozen.nf4 import FourBit
from areno.ops.linear import TrainedLinear
from areno.ops.lora import Projection, lora_linear
from areno.ops.lora.adapters import Adapter


def project(x: Tensor, *siblings: nn.Module) -> Tensor:
    """The outputs of linear layers that share the input x, side by side, from one product where that is the same."""
    if projection := frozen_projection(*siblings):
        return lora_linear(x.to(compute_dtype(x)), projection)
    linears: Sequence[Any] = siblings
    if all(map(is_plain_linear, linears)) and _alike([linear.bias is None for linear in linears]):
        dtype, bias = compute_dtype(x), _bias(linears)
        weight = stacked([linear.weight for linear in linears]).to(dtype)
        y = TrainedLinear.apply(rows_of(x.to(dtype)), weight, None if bias is None else bias.to(dtype))
        return y.view(*x.shape[:-1], len(weight))
    if len(siblings) == 1:
        return siblings[0](x)
    return torch.cat([project(x, sibling) for sibling in siblings], -1)


def project_gated(x: Tensor, gate: Gate, linear: Any) -> Tensor:
    """A linear layer's output on the gate of x, which is [gate, up]."""
    if not (use_triton(x) and is_plain_linear(linear) and linear.weight.requires_grad):
        return project(activate_and_mul(x, gate), linear)
    from areno.ops.activation.linear import GatedLinear

    dtype = compute_dtype(x)
    bias = None if linear.bias is None else linear.bias.to(dtype)
    y = GatedLinear.apply(rows_of(x.to(dtype)), linear.weight.to(dtype), bias, gate)
    return y.view(*x.shape[:-1], linear.out_features)


def frozen_projection(*siblings: nn.Module) -> Projection | None:
    """The siblings as one, or None unless they are all frozen, all of a kind, and fully understood.

    Those without an adapter must come last.
    """
    bases: list[Any] = []
    adapters: list[Adapter] = []
    for module in siblings:
        if type(module).__module__.startswith("peft.tuners.lora.") and type(module).__name__ in _LORA_CLASSES:
            if (found := _active_adapters(module)) is None or (found and len(adapters) < len(bases)):
                return None
            adapters += found
            module = module.base_layer  # type: ignore[assignment]
        bases.append(module)
    weight = _frozen_weight(bases)
    if weight is None or not _alike([base.bias is None for base in bases]):
        return None
    return Projection(
        weight, tuple(adapters), _bias(bases), sum([base.out_features for base in bases[len(adapters) :]])
    )


def is_plain_linear(module: nn.Module) -> bool:
    return type(module) is nn.Linear and type(module.weight) is nn.Parameter and can_bypass(module)


def join(*siblings: nn.Module) -> None:
    """Lays the siblings' weights in one buffer, so that one product serves them without a second copy."""
    bases: list[Any] = [getattr(module, "base_layer", module) for module in siblings]
    if len(bases) == 1 or not all(is_plain_linear(base) or type(base) is Fp8Linear for base in bases):
        return
    if _alike([(base.weight.dtype, base.weight.device) for base in bases]):
        lay_side_by_side([base.weight for base in bases])
        if type(bases[0]) is Fp8Linear:
            lay_side_by_side([base.scales for base in bases])


_LORA_CLASSES = (lora.Linear.__name__, "Linear4bit")


def _active_adapters(layer: Any) -> list[Adapter] | None:
    """The one adapter that PEFT would apply, or none. None for anything more: DoRA, dropout, several at once."""
    if not can_bypass(layer) or (layer.merged and layer.disable_adapters):
        return None
    names = [name for name in layer.active_adapters if name in layer.lora_A]
    if layer.merged or layer.disable_adapters or not names:
        return []
    name = names[0]
    a, b, dropout = layer.lora_A[name], layer.lora_B[name], layer.lora_dropout[name]
    if len(names) > 1 or name in layer.lora_variant or (dropout.training and type(dropout) is not nn.Identity):
        return None
    if not (is_plain_linear(a) and is_plain_linear(b)) or b.bias is not None:
        return None
    return [Adapter(a.weight, b.weight, float(layer.scaling[name]))]


def _frozen_weight(bases: Sequence[Any]) -> FrozenWeight | None:
    kind = type(bases[0])
    if not all(type(base) is kind and can_bypass(base) for base in bases):
        return None
    if kind is not nn.Linear and kind is not Fp8Linear and kind.__name__ != "Linear4bit":
        return None
    parts = tuple([base.weight for base in bases])
    if kind is Fp8Linear:
        return Fp8(parts, tuple([base.scales for base in bases]))
    if kind is nn.Linear:
        frozen = all(type(part) is nn.Parameter and not part.requires_grad for part in parts)
        return Dense(parts) if frozen else None
    states = tuple([getattr(base.weight, "quant_state", base.quant_state) for base in bases])  # the layer's under FSDP
    standard = all(state is not None and not getattr(state, "packing_format_for_cpu", False) for state in states)
    return FourBit(parts, states) if standard else None


def _bias(linears: Sequence[Any]) -> Tensor | None:
    return None if linears[0].bias is None else torch.cat([linear.bias for linear in linears])


def _alike(values: Sequence[Any]) -> bool:
    return all(value == values[0] for value in values)
