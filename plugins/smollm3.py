"""SmolLM3: Llama with some layers that do not rotate."""

from areno.engine.plugin import TINY, Plugin
from areno.layers import GatedMLP, PreNormDecoder, RMSNorm, RotaryAttention

PLUGIN = Plugin(
    model_types=("smollm3",),
    roles={
        "SmolLM3RMSNorm": RMSNorm(),
        "SmolLM3Attention": RotaryAttention(window="sliding_window", rotates="use_rope"),
        "SmolLM3MLP": GatedMLP(),
        "SmolLM3DecoderLayer": PreNormDecoder(),
    },
    tiny=TINY | {"no_rope_layer_interval": 2},
)
