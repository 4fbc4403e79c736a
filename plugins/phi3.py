"""Phi-3 and Phi-4: one projection for q, k and v and one for gate and up, and rotation of a part of each head."""

from areno.engine.plugin import TINY, Plugin
from areno.layers import GatedMLP, RMSNorm, RotaryAttention

PLUGIN = Plugin(
    model_types=("phi3",),
    roles={
        "Phi3RMSNorm": RMSNorm(),
        "Phi3Attention": RotaryAttention(qkv=("qkv_proj",), window="config.sliding_window"),
        "Phi3MLP": GatedMLP(up=("gate_up_proj",), activation="activation_fn"),
    },
    lora_targets=("qkv_proj", "o_proj", "gate_up_proj", "down_proj"),
    tiny=TINY | {"original_max_position_embeddings": 512, "partial_rotary_factor": 0.75, "sliding_window": 32},
)
