"""Attention in which later layers reuse the keys and values of an earlier one, as in Gemma 4."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from areno.layers.attention.roles import RotaryAttention, head_norm
from areno.layers.linear import project
from areno.layers.norm import epsilon, fusable_norm
from areno.ops.rotary import rope, split_and_rope
from areno.ops.rotary.reference import Heads, split_heads


@dataclass(frozen=True)
class SharedAttention(RotaryAttention):
    """Every head is normalised, values too. A layer without `v_proj` takes its values from `k_proj`.

    A layer with neither reads those that the last layer of its type left in `shared_kv_states`. They keep their place
    in the graph, so the gradient of every reader flows back to that layer, also under checkpointing.
    """

    name = "attention with shared keys"

    window: str | None = "sliding_window"

    def projections(self, module: Any) -> list[nn.Module]:
        return [layer for name in self.qkv if (layer := getattr(module, name, None)) is not None]

    def function(self, module: Any, hidden: Tensor, tables: Any, kwargs: dict[str, Any]) -> Callable[..., Any]:
        function = super().function(module, hidden, tables, kwargs)
        is_shared = module.is_kv_shared_layer or module.store_full_length_kv
        return partial(function, shared_as=module.layer_type) if is_shared and "continuation" in kwargs else function

    def heads(self, module: Any, hidden: Tensor, tables: Any, kwargs: dict[str, Any]) -> Heads:
        qkv = project(hidden, *self.projections(module)).unflatten(-1, (-1, module.head_dim))
        shared, (cos, sin) = kwargs["shared_kv_states"], tables
        if module.is_kv_shared_layer:
            norm = head_norm(module.q_norm, module.q_norm, qkv)
            q = split_and_rope(qkv if norm else module.q_norm(qkv), cos, sin, 0, norm).q
            k, v = (x.transpose(1, 2) for x in shared[module.layer_type])
            return Heads(q, k, v, None)

        kv_heads = module.config.num_attention_heads // module.num_key_value_groups
        if module.v_proj is None:
            qkv = torch.cat([qkv, qkv[..., -kv_heads:, :]], -2)
        norm = head_norm(module.q_norm, module.k_norm, qkv)
        if norm and fusable_norm(module.v_norm) and epsilon(module.v_norm) == norm.eps:
            heads = split_and_rope(qkv, cos, sin, kv_heads, norm._replace(values=True))
        else:
            q, k, v, _ = split_heads(qkv, kv_heads, gated=False)
            heads = Heads(rope(module.q_norm(q), cos, sin), rope(module.k_norm(k), cos, sin), module.v_norm(v), None)
        if module.store_full_length_kv:
            shared[module.layer_type] = heads.k.transpose(1, 2), heads.v.transpose(1, 2)
        return heads
