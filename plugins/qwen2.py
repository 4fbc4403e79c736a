"""Qwen2 and Qwen2.5: Llama with biases on q, k and v."""

from areno.engine.plugin import TINY, Plugin
from areno.layers import GatedMLP, PreNormDecoder, RMSNorm, RotaryAttention

PLUGIN = Plugin(
    model_types=("qwen2",),
    roles={
        "Qwen2RMSNorm": RMSNorm(),
        "Qwen2Attention": RotaryAttention(window="sliding_window"),
        "Qwen2MLP": GatedMLP(),
        "Qwen2DecoderLayer": PreNormDecoder(),
    },
    tiny=TINY
    | {"use_sliding_window": True, "sliding_window": 32, "layer_types": ["sliding_attention", "full_attention"]},
)
