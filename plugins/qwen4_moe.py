"""Qwen 4's text models with experts, and with an n-gram memory in some layers. They differ only in their names."""

from areno.engine.plugin import TINY, Plugin
from areno.layers import Experts, GatedDeltaNet, GatedMLP, Head
from areno.layers.attention.indexed import IndexedAttention
from areno.layers.backbone import IndexedBackbone
from areno.layers.mixers.delta_net import redraw_mixers
from areno.layers.routing import router_loss
from areno.layers.streams.gated import GatedStreamsDecoder, NGramMemory, StreamNorm

ROLES = {
    "RMSNorm": StreamNorm(offset=1.0),
    "Attention": IndexedAttention(qk_norm=True, output_gate=True),
    "GatedDeltaNet": GatedDeltaNet(),
    "MLP": GatedMLP(),
    "Experts": Experts(),
    "PLELayer": NGramMemory(),
    "DecoderLayer": GatedStreamsDecoder(),
    "Model": IndexedBackbone(),
}

PLUGIN = Plugin(
    model_types=("qwen4_moe_text", "qwen4_exp_text"),
    roles={f"Qwen4{family}Text{name}": role for family in ("Moe", "Exp") for name, role in ROLES.items()},
    head=Head(auxiliary_loss=router_loss),
    lora_targets=(
        *("q_proj", "k_proj", "v_proj", "o_proj", "in_proj_qkv", "in_proj_z", "out_proj"),
        *("shared_expert.gate_proj", "shared_expert.up_proj", "shared_expert.down_proj"),
    ),
    expert_targets=("experts.gate_up_proj", "experts.down_proj"),
    tiny=TINY
    | {"head_dim": 32, "layer_types": ["linear_attention", "full_attention"], "output_gate_type": "sigmoid"}
    | {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
    | {"indexer_n_heads": 16, "indexer_kv_heads": 1, "indexer_head_dim": 16}
    | {"indexer_budget": 32, "indexer_compress_ratio": 4, "hc_lowrank": 16}
    | {"rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]}}
    | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "shared_expert_intermediate_size": 32}
    | {"ple_layer_ids": [1], "ple_embed_dim": 32, "heads_per_ngram": 2}
    | {"ngram_vocab_size_base": 256, "split_ngram_parts": 4},
    redraw=redraw_mixers,
)
