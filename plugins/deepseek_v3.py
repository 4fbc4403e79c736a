"""DeepSeek-V3 and R1: latent attention, and routed experts beside a shared one."""

from areno.engine.plugin import TINY, Plugin
from areno.layers import Experts, GatedMLP, LatentAttention, PreNormDecoder, RMSNorm

PLUGIN = Plugin(
    model_types=("deepseek_v3",),
    roles={
        "DeepseekV3RMSNorm": RMSNorm(),
        "DeepseekV3Attention": LatentAttention(),
        "DeepseekV3MLP": GatedMLP(),
        "DeepseekV3Experts": Experts(),
        "DeepseekV3DecoderLayer": PreNormDecoder(),
    },
    lora_targets=(
        *("q_proj", "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"),
        *(f"{block}.{name}_proj" for block in ("mlp", "shared_experts") for name in ("gate", "up", "down")),
    ),
    expert_targets=("experts.gate_up_proj", "experts.down_proj"),
    tiny=TINY
    | {"num_key_value_heads": 4, "q_lora_rank": None, "kv_lora_rank": 32, "rope_interleave": False}
    | {"qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16}
    | {"first_k_dense_replace": 1, "moe_intermediate_size": 24}
    | {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1},
)
