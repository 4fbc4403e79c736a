"""The routed experts of a mixture-of-experts block, in 16 bits or in 4, with or without LoRA."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from peft.tuners.lora import ParamWrapper
from torch import Tensor

from areno.layers.mlp import activation_name
from areno.layers.role import Role, can_bypass, stock
from areno.ops.activation import Gate
from areno.ops.backend import compute_dtype, use_triton_products
from areno.ops.experts import Projection, routed_mlp
from areno.ops.experts.four_bit import FourBit
from areno.ops.lora.adapters import Adapter

PROJECTIONS = ("gate_up_proj", "down_proj")


def plain_gate(experts: Any) -> Gate | None:
    activation = activation_name(experts.act_fn)
    return Gate(activation) if activation else None


@dataclass(frozen=True)
class Experts(Role):
    """Σ over a token's chosen experts e of weight[e] · down[e](gate(gate_up[e](x))).

    It also plays PEFT's `ParamWrapper` around the experts. That would add B A to every expert's weights on each call,
    keep the sum for the backward pass and form its full gradient. Here tokens go through A and then B.
    """

    name = "experts"
    may_idle = True

    gate: Callable[[Any], Gate | None] = plain_gate
    """The gated activation, from the module. None if there is no kernel for it."""

    def objection(self, module: Any) -> str | None:
        experts, wrappers = _unwrap(module)
        if any(wrapper.parameter_name not in PROJECTIONS for wrapper in wrappers):
            return "it adapts something other than the experts' projections"
        if self.gate(experts) is None:
            return "there is no kernel for its activation"
        return None

    def capturable(self, module: Any) -> bool:
        """Without the kernels, the host has to learn how many tokens each expert got."""
        weight = _unwrap(module)[0].down_proj
        return weight.is_cuda and use_triton_products(weight)

    def forward(self, module: Any, *args: Any, **kwargs: Any) -> Tensor:
        experts, wrappers = _unwrap(module)
        gate = self.gate(experts)
        inner = [wrapper.base_layer for wrapper in wrappers]
        if gate is None or kwargs or not all(map(can_bypass, inner)) or any(wrapper.merged for wrapper in wrappers):
            return stock(module)(*args, **kwargs)
        return run_experts(experts, wrappers, gate, *args)


@torch.compiler.disable
def run_experts(
    experts: Any, wrappers: Sequence[Any], gate: Gate | Callable[[Tensor], Tensor],
    hidden_states: Tensor, chosen: Tensor, weights: Tensor,
) -> Tensor:  # fmt: skip
    """Takes [tokens, width], [tokens, k] and [tokens, k]. `torch.compile` cannot trace the kernels' arguments."""
    dtype = compute_dtype(experts.down_proj if experts.down_proj.is_floating_point() else hidden_states)
    gate_up, down = (_projection(experts, wrappers, name) for name in PROJECTIONS)
    return routed_mlp(hidden_states.to(dtype), chosen, weights, gate_up, down, gate).to(hidden_states.dtype)


def active_weights(model: Any) -> int:
    """The weights that one token meets: all but those of the experts that it did not choose."""
    config = model.config.get_text_config()
    chosen = getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", None) or 1
    count = model.num_parameters()
    for name, weight in model.named_parameters():
        if weight.ndim == 3 and name.endswith(PROJECTIONS):
            count += weight.shape[1:].numel() * (chosen * (1 if weight.is_floating_point() else 2) - len(weight))
    return count


def _projection(experts: Any, wrappers: Sequence[Any], name: str) -> Projection:
    weight = getattr(experts, name)
    if not weight.is_floating_point():
        scales = getattr(experts, f"{name}_scales")
        weight = FourBit(weight, scales.view(torch.bfloat16) if scales.itemsize == 2 else scales)
    elif experts.is_transposed:
        weight = weight.mT
    adapters = [
        _adapter(wrapper, adapter)
        for wrapper in wrappers
        if wrapper.parameter_name == name and not wrapper.disable_adapters
        for adapter in wrapper.active_adapters
        if adapter in wrapper.lora_A
    ]
    if len(adapters) > 1:  # several are one of a higher rank
        a, b = torch.cat([a for a, _, _ in adapters], 1), torch.cat([b * scale for _, b, scale in adapters], 2)
        adapters = [Adapter(a, b, 1.0)]
    return Projection(
        weight, next(iter(adapters), None), getattr(experts, f"{name}_bias") if experts.has_bias else None
    )


def _adapter(wrapper: Any, name: str) -> Adapter:
    """A [experts, rank, in] and B [experts, out, rank]. PEFT stacks A by expert, but B by rank."""
    a = wrapper.lora_A[name].weight.unflatten(0, (wrapper.num_experts, -1))
    b = wrapper.lora_B[name].weight.unflatten(1, (-1, wrapper.num_experts)).permute(2, 0, 1)
    return Adapter(a, b, wrapper.scaling[name])


def _unwrap(module: Any) -> tuple[Any, list[Any]]:
    """The experts, and the wrappers around them: PEFT nests one for each adapted parameter."""
    wrappers = []
    while isinstance(module, ParamWrapper):
        wrappers.append(module)
        module = module.base_layer
    return module, wrappers
