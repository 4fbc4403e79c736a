"""Decoder layers, replaced so that their residual adds happen inside the norms that follow them."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from areno.layers.norm import add_and_norm
from areno.layers.role import Role, has_cache, stock


@dataclass(frozen=True)
class PreNormDecoder(Role):
    """x + mixer(norm(x)), then x + mlp(norm(x)), under Llama's attribute names. The mixer may be `linear_attn`."""

    name = "decoder layer"

    def forward(self, module: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if args or has_cache(kwargs):
            return stock(module)(hidden_states, *args, **kwargs)
        normed, stream = add_and_norm(module.input_layernorm, hidden_states)
        if hasattr(module, "linear_attn"):
            mixed = module.linear_attn(hidden_states=normed, **kwargs)
        else:
            mixed, _ = module.self_attn(hidden_states=normed, **kwargs)
        normed, stream = add_and_norm(module.post_attention_layernorm, mixed, stream)
        return stream + module.mlp(normed)
