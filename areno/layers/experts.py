"""The experts of a mixture-of-experts block: all of them in two grouped products, with or without LoRA."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners.lora import ParamWrapper
from torch import Tensor

from areno.layers.mlp import activation_name
from areno.layers.role import Role, can_bypass, stock
from areno.ops.activation import Gate, activate_and_mul
from areno.ops.backend import compute_dtype, has_large_shared_memory
from areno.ops.dispatch import Dispatch

PROJECTIONS = ("gate_up_proj", "down_proj")
ALIGNMENT = 8
"""A grouped product wants the rows of its operands to be multiples of 16 bytes."""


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
        if any(size % ALIGNMENT for size in experts.down_proj.shape[1:]):
            return f"its widths are not multiples of {ALIGNMENT}"
        return None

    def capturable(self, module: Any) -> bool:
        """Elsewhere PyTorch loops over the experts on the host."""
        weight = _unwrap(module)[0].down_proj
        return has_large_shared_memory(weight) and weight.dtype == torch.bfloat16

    def forward(self, module: Any, *args: Any, **kwargs: Any) -> Tensor:
        experts, wrappers = _unwrap(module)
        gate = self.gate(experts)
        inner = [wrapper.base_layer for wrapper in wrappers]
        unusual = kwargs or not all(map(can_bypass, inner)) or any(wrapper.merged for wrapper in wrappers)
        if gate is None or unusual or not _has_grouped_product(experts.down_proj):
            return stock(module)(*args, **kwargs)
        hidden_states, chosen, weights = args  # [T, width], [T, k], [T, k]
        dtype = compute_dtype(experts.down_proj)
        dispatch = Dispatch.of(chosen, len(experts.down_proj))

        gate_up = _project(dispatch.scatter(hidden_states.to(dtype)), dispatch, experts, wrappers, "gate_up_proj")
        if experts.has_bias:
            gate_up = gate_up + F.embedding(dispatch.experts, experts.gate_up_proj_bias.to(dtype))
        # Weighing before the last product, not after, spares keeping its k outputs per token for the backward pass.
        gated = activate_and_mul(gate_up, gate) * weights.flatten().gather(0, dispatch.order)[:, None].to(dtype)
        out = dispatch.gather(_project(gated, dispatch, experts, wrappers, "down_proj"))
        if experts.has_bias:
            all_weights = weights.new_zeros(len(weights), len(experts.down_proj)).scatter(1, chosen, weights)
            out = torch.addmm(out, all_weights.to(dtype), experts.down_proj_bias.to(dtype))
        return out.to(hidden_states.dtype)


def _project(x: Tensor, dispatch: Dispatch, experts: Any, wrappers: list[Any], name: str) -> Tensor:
    """Each of the sorted rows [T · k, in] through its own expert's projection and adapters."""
    weight = getattr(experts, name).to(x.dtype)
    out = F.grouped_mm(x, weight if experts.is_transposed else weight.mT, offs=dispatch.ends)
    for wrapper in wrappers:
        if wrapper.parameter_name == name and not wrapper.disable_adapters:
            for adapter in filter(wrapper.lora_A.__contains__, wrapper.active_adapters):
                a, b = _factors(wrapper, adapter, x.dtype)
                low_rank = F.grouped_mm(x, a.mT, offs=dispatch.ends) * wrapper.scaling[adapter]
                out = out.add_(F.grouped_mm(low_rank, b, offs=dispatch.ends))
    return out


def _factors(wrapper: Any, adapter: str, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """A [experts, rank, in] and Bᵀ [experts, rank, out]. PEFT stacks A by expert, but B by rank."""
    a = wrapper.lora_A[adapter].weight.to(dtype).unflatten(0, (wrapper.num_experts, -1))
    b = wrapper.lora_B[adapter].weight.to(dtype).unflatten(1, (-1, wrapper.num_experts)).permute(2, 1, 0)
    if spare := -a.shape[1] % ALIGNMENT:
        a, b = F.pad(a, (0, 0, 0, spare)), F.pad(b, (0, 0, 0, spare))
    return a, b.contiguous()


def _unwrap(module: Any) -> tuple[Any, list[Any]]:
    """The experts, and the wrappers around them: PEFT nests one for each adapted parameter."""
    wrappers = []
    while isinstance(module, ParamWrapper):
        wrappers.append(module)
        module = module.base_layer
    return module, wrappers


def _has_grouped_product(weight: Tensor) -> bool:
    if torch.compiler.is_compiling() and compute_dtype(weight) != torch.bfloat16:  # the only one that it can trace
        return False
    supported = weight.is_cpu or (weight.is_cuda and torch.cuda.get_device_properties(weight.device).major >= 8)
    return supported and weight.dtype in (torch.float32, torch.bfloat16, torch.float16)
