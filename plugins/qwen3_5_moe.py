"""Qwen3.5's text model with experts."""

from areno.engine.plugin import TINY, Plugin
from areno.layers import Experts, GatedDeltaNet, GatedMLP, Head, PreNormDecoder, RMSNorm, RotaryAttention
from areno.layers.mixers.delta_net import redraw_mixers
from areno.layers.routing import router_loss

PLUGIN = Plugin(
    model_types=("qwen3_5_moe_text",),
    roles={
        "Qwen3_5MoeRMSNorm": RMSNorm(offset=1.0),
        "Qwen3_5MoeAttention": RotaryAttention(qk_norm=True, output_gate=True),
        "Qwen3_5MoeGatedDeltaNet": GatedDeltaNet(),
        "Qwen3_5MoeDecoderLayer": PreNormDecoder(),
        "Qwen3_5MoeMLP": GatedMLP(),
        "Qwen3_5MoeExperts": Experts(),
    },
    head=Head(auxiliary_loss=router_loss),
    lora_targets=(
        *("q_proj", "k_proj", "v_proj", "o_proj", "in_proj_qkv", "in_proj_z", "out_proj"),
        *("shared_expert.gate_proj", "shared_expert.up_proj", "shared_expert.down_proj"),
    ),
    expert_targets=("experts.gate_up_proj", "experts.down_proj"),
    tiny=TINY
    | {"head_dim": 32, "layer_types": ["linear_attention", "full_attention"]}
    | {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
    | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "shared_expert_intermediate_size": 32}
    | {"rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]}},
    redraw=redraw_mixers,
)
