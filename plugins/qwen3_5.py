"""Qwen3.5's dense text model: gated attention or linear attention."""

from areno.engine.plugin import TINY, Plugin
from areno.layers import GatedDeltaNet, GatedMLP, PreNormDecoder, RMSNorm, RotaryAttention
from areno.layers.mixers.delta_net import redraw_mixers

PLUGIN = Plugin(
    model_types=("qwen3_5_text",),
    roles={
        "Qwen3_5RMSNorm": RMSNorm(offset=1.0),
        "Qwen3_5Attention": RotaryAttention(qk_norm=True, output_gate=True),
        "Qwen3_5GatedDeltaNet": GatedDeltaNet(),
        "Qwen3_5DecoderLayer": PreNormDecoder(),
        "Qwen3_5MLP": GatedMLP(),
    },
    lora_targets=(
        *("q_proj", "k_proj", "v_proj", "o_proj", "in_proj_qkv", "in_proj_z", "out_proj"),
        *("gate_proj", "up_proj", "down_proj"),
    ),
    tiny=TINY
    | {"head_dim": 32, "layer_types": ["linear_attention", "full_attention"]}
    | {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
    | {"rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]}},
    redraw=redraw_mixers,
)
