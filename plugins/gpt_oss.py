"""gpt-oss: attention with sinks, and experts with biases and a clamped, interleaved gate."""

from typing import Any

from areno.engine.plugin import TINY, Plugin
from areno.layers import Attention, Experts, Head, RMSNorm
from areno.layers.routing import router_loss
from areno.ops.activation import Gate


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
        "GptOssAttention": Attention(),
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
