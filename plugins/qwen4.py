"""Qwen 4's dense text model: Qwen3.5's sublayers on four residual streams, with an indexer in the attention."""

from areno.engine.plugin import TINY, Plugin
from areno.layers import GatedDeltaNet, GatedMLP
from areno.layers.attention.indexed import IndexedAttention
from areno.layers.backbone import IndexedBackbone
from areno.layers.mixers.delta_net import redraw_mixers
from areno.layers.streams.gated import GatedStreamsDecoder, StreamNorm

PLUGIN = Plugin(
    model_types=("qwen4_text",),
    roles={
        "Qwen4TextRMSNorm": StreamNorm(offset=1.0),
        "Qwen4TextAttention": IndexedAttention(qk_norm=True, output_gate=True),
        "Qwen4TextGatedDeltaNet": GatedDeltaNet(),
        "Qwen4TextMLP": GatedMLP(),
        "Qwen4TextDecoderLayer": GatedStreamsDecoder(),
        "Qwen4TextModel": IndexedBackbone(),
    },
    lora_targets=(
        *("q_proj", "k_proj", "v_proj", "o_proj", "in_proj_qkv", "in_proj_z", "out_proj"),
        *("gate_proj", "up_proj", "down_proj"),
    ),
    tiny=TINY
    | {"head_dim": 32, "layer_types": ["linear_attention", "full_attention"], "output_gate_type": "sigmoid"}
    | {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
    | {"indexer_n_heads": 16, "indexer_kv_heads": 1, "indexer_head_dim": 16}
    | {"indexer_budget": 32, "indexer_compress_ratio": 4, "hc_lowrank": 16}
    | {"rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]}},
    redraw=redraw_mixers,
)
