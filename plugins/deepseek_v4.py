"""DeepSeek-V4: four residual streams. Its compressed attention stays stock and crosses documents, so no packing."""

from typing import Any

from areno.engine.plugin import TINY, Plugin
from areno.layers import Experts, GatedMLP, Head, HyperConnection, HyperDecoder, HyperHead, RMSNorm
from areno.layers.routing import router_loss
from areno.ops.activation import Gate


def spread_the_hash(model: Any) -> None:
    """A fresh table sends every token to expert 0."""
    model.model.layers[0].mlp.gate.tid2eid.random_(2)[:, 1] += 2


PLUGIN = Plugin(
    model_types=("deepseek_v4",),
    roles={
        "DeepseekV4RMSNorm": RMSNorm(),
        "DeepseekV4MLP": GatedMLP(limit="limit"),
        "DeepseekV4Experts": Experts(lambda experts: Gate("silu", experts.limit)),
        "DeepseekV4HyperConnection": HyperConnection(),
        "DeepseekV4HyperHead": HyperHead(),
        "DeepseekV4DecoderLayer": HyperDecoder(routes_by_token=True),
    },
    head=Head(auxiliary_loss=router_loss),
    lora_targets=(
        *(f"self_attn.{name}_proj" for name in ("q_a", "q_b", "kv", "o_b")),
        *(f"shared_experts.{name}_proj" for name in ("gate", "up", "down")),
    ),
    expert_targets=("experts.gate_up_proj", "experts.down_proj"),
    needs_masks=True,
    capturable=False,
    tiny=TINY
    | {"num_hidden_layers": 3, "num_key_value_heads": 1, "head_dim": 32, "partial_rotary_factor": 0.25}
    | {"q_lora_rank": 32, "o_groups": 2, "o_lora_rank": 16, "sliding_window": 32}
    | {"layer_types": ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"]}
    | {"compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 16}}
    | {"index_n_heads": 2, "index_head_dim": 16, "index_topk": 128}
    | {"mlp_layer_types": ["hash_moe", "moe", "moe"], "n_routed_experts": 4, "num_experts_per_tok": 2}
    | {"intermediate_size": 32, "moe_intermediate_size": 32, "swiglu_limit": 1.5},
    redraw=spread_the_hash,
)
