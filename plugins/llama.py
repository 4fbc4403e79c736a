"""Llama, and the many models that share its code, such as SmolLM2."""

from areno.engine.plugin import TINY, Plugin
from areno.layers import GatedMLP, PreNormDecoder, RMSNorm, RotaryAttention

PLUGIN = Plugin(
    model_types=("llama",),
    roles={
        "LlamaRMSNorm": RMSNorm(),
        "LlamaAttention": RotaryAttention(),
        "LlamaMLP": GatedMLP(),
        "LlamaDecoderLayer": PreNormDecoder(),
    },
    tiny=TINY,
)
