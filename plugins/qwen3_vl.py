"""Qwen3-VL's language model: Qwen3, with rotary tables that follow an image's three axes."""

from areno.engine.plugin import TINY, Plugin
from areno.layers import GatedMLP, PreNormDecoder, RMSNorm, RotaryAttention

PLUGIN = Plugin(
    model_types=("qwen3_vl_text",),
    roles={
        "Qwen3VLTextRMSNorm": RMSNorm(),
        "Qwen3VLTextAttention": RotaryAttention(qk_norm=True),
        "Qwen3VLTextMLP": GatedMLP(),
        "Qwen3VLTextDecoderLayer": PreNormDecoder(),
    },
    tiny=TINY | {"head_dim": 32, "rope_parameters": {"rope_theta": 1e4, "mrope_section": [6, 5, 5]}},
)
