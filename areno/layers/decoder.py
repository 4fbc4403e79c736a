"""Decoder layers, replaced so that their residual adds happen inside the norms that follow them."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from areno.layers.norm import add_and_norm
from areno.layers.role import Role, has_cache, stock


@dataclass(frozen=True)
class PreNormDecoder(Role):
    """x + mixer(norm(x)), then x + mlp(norm(x)), where the mixer is `self_attn` unless the layer has another."""

    name = "decoder layer"

    norms: tuple[str, str] = ("input_layernorm", "post_attention_layernorm")
    mixer: str = "linear_attn"
    """What some layers have in place of attention."""
    mlp: str = "mlp"

    def forward(self, module: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if args or has_cache(kwargs):
            return stock(module)(hidden_states, *args, **kwargs)
        first, second = (getattr(module, name) for name in self.norms)
        normed, stream = add_and_norm(first, hidden_states)
        if hasattr(module, self.mixer):
            mixed = getattr(module, self.mixer)(hidden_states=normed, **kwargs)
        else:
            mixed, _ = module.self_attn(hidden_states=normed, **kwargs)
        normed, stream = add_and_norm(second, mixed, stream)
        return stream + getattr(module, self.mlp)(normed)
