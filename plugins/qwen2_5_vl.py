"""Qwen2.5-VL's language model: Qwen2, with rotary tables that follow an image's three axes."""

from areno.engine.plugin import TINY, Plugin
from areno.layers import GatedMLP, PreNormDecoder, RMSNorm, RotaryAttention

PLUGIN = Plugin(
    model_types=("qwen2_5_vl_text",),
    roles={
        "Qwen2_5_VLRMSNorm": RMSNorm(),
        "Qwen2_5_VLAttention": RotaryAttention(window="sliding_window"),
        "Qwen2MLP": GatedMLP(),
        "Qwen2_5_VLDecoderLayer": PreNormDecoder(),
    },
    tiny=TINY
    | {"use_sliding_window": True, "sliding_window": 32, "max_window_layers": 1}
    | {"rope_parameters": {"rope_theta": 1e4, "mrope_section": [2, 3, 3]}},
)
