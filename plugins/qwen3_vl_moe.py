"""Qwen3-VL's language model with experts."""

from areno.engine.plugin import TINY, Plugin
from areno.layers import Experts, GatedMLP, Head, PreNormDecoder, RMSNorm, RotaryAttention
from areno.layers.routing import router_loss

PLUGIN = Plugin(
    model_types=("qwen3_vl_moe_text",),
    roles={
        "Qwen3VLMoeTextRMSNorm": RMSNorm(),
        "Qwen3VLMoeTextAttention": RotaryAttention(qk_norm=True),
        "Qwen3VLMoeTextMLP": GatedMLP(),
        "Qwen3VLMoeTextExperts": Experts(),
        "Qwen3VLMoeTextDecoderLayer": PreNormDecoder(),
    },
    head=Head(auxiliary_loss=router_loss),
    lora_targets=("q_proj", "k_proj", "v_proj", "o_proj", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"),
    expert_targets=("experts.gate_up_proj", "experts.down_proj"),
    tiny=TINY
    | {"head_dim": 32, "rope_parameters": {"rope_theta": 1e4, "mrope_section": [6, 5, 5]}}
    | {"mlp_only_layers": [0], "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24},
)
