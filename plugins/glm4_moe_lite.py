"""GLM-4.7-Flash: DeepSeek-V3's layers under other names."""

from areno.engine.plugin import TINY, Plugin
from areno.layers import Experts, GatedMLP, LatentAttention, PreNormDecoder, RMSNorm

PLUGIN = Plugin(
    model_types=("glm4_moe_lite",),
    roles={
        "Glm4MoeLiteRMSNorm": RMSNorm(),
        "Glm4MoeLiteAttention": LatentAttention(),
        "Glm4MoeLiteMLP": GatedMLP(),
        "Glm4MoeLiteExperts": Experts(),
        "Glm4MoeLiteDecoderLayer": PreNormDecoder(),
    },
    lora_targets=(
        *("q_proj", "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"),
        *(f"{block}.{name}_proj" for block in ("mlp", "shared_experts") for name in ("gate", "up", "down")),
    ),
    expert_targets=("experts.gate_up_proj", "experts.down_proj"),
    tiny=TINY
    | {"num_key_value_heads": 4, "q_lora_rank": 32, "kv_lora_rank": 32}
    | {"qk_nope_head_dim": 24, "qk_rope_head_dim": 8, "v_head_dim": 32}
    | {"mlp_layer_types": ["dense", "sparse"], "moe_intermediate_size": 24}
    | {"n_routed_experts": 4, "num_experts_per_tok": 2},
)
