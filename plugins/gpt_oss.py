"""gpt-oss: attention with sinks, and experts with biases and a clamped, interleaved gate."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from areno.engine.plugin import TINY, Plugin
from areno.layers import Experts, Head, RMSNorm, RotaryAttention
from areno.layers.routing import router_loss
from areno.ops.activation import Gate
from areno.ops.rotary.reference import Heads


@dataclass(frozen=True)
class HalfTables(RotaryAttention):
    """Its cos and sin have each angle once, where Llama's have it for both halves of a head."""

    def heads(self, module: Any, hidden: Tensor, tables: Any, kwargs: dict[str, Any]) -> Heads:
        cos, sin = (torch.cat([table, table], -1) for table in tables)
        return super().heads(module, hidden, (cos, sin), kwargs)


def gate(experts: Any) -> Gate | None:
    """Quick GELU is x σ(1.702 x)."""
    return Gate("quick_gelu", experts.limit, shift=1.0, interleaved=True) if experts.alpha == 1.702 else None


def reach_the_clamp(model: Any) -> None:
    for layer in model.model.layers:
        layer.mlp.experts.gate_up_proj.mul_(5)
        layer.mlp.experts.down_proj.mul_(0.1)


PLUGIN = Plugin(
    model_types=("gpt_oss",),
    roles={
        "GptOssRMSNorm": RMSNorm(),
        "GptOssAttention": HalfTables(window="sliding_window", sinks="sinks"),
        "GptOssExperts": Experts(gate),
    },
    head=Head(auxiliary_loss=router_loss),
    expert_targets=("experts.gate_up_proj", "experts.down_proj"),
    host_tables=("embed_tokens",),  # the 20B model leaves a card of 16 GB little else to spare
    tiny=TINY
    | {"head_dim": 16, "sliding_window": 32, "max_position_embeddings": 131072}
    | {"intermediate_size": 48, "num_local_experts": 4, "num_experts_per_tok": 2},
    redraw=reach_the_clamp,
)
