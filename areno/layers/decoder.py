"""A decoder layer, replaced so that its residual adds happen inside the norms that follow them."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from areno.layers.norm import add_and_norm
from areno.layers.role import Role, has_cache, stock


@dataclass(frozen=True)
class PreNormDecoder(Role):
    """x + attention(norm(x)), then x + mlp(norm(x)), under Llama's attribute names."""

    name = "decoder layer"

    def forward(self, module: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if args or has_cache(kwargs):
            return stock(module)(hidden_states, *args, **kwargs)
        normed, stream = add_and_norm(module.input_layernorm, hidden_states)
        attended, _ = module.self_attn(hidden_states=normed, **kwargs)
        normed, stream = add_and_norm(module.post_attention_layernorm, attended, stream)
        return stream + module.mlp(normed)
