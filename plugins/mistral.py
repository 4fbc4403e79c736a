"""Mistral: Llama with one sliding window for all layers."""

from areno.engine.plugin import TINY, Plugin
from areno.layers import GatedMLP, PreNormDecoder, RMSNorm, RotaryAttention

PLUGIN = Plugin(
    model_types=("mistral",),
    roles={
        "MistralRMSNorm": RMSNorm(),
        "MistralAttention": RotaryAttention(window="config.sliding_window"),
        "MistralMLP": GatedMLP(),
        "MistralDecoderLayer": PreNormDecoder(),
    },
    tiny=TINY | {"sliding_window": 32},
)
