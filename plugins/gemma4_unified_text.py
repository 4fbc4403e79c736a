"""The language model of Gemma 4 without towers. Its global layers take their values from the keys' projection."""

from areno.engine.plugin import TINY, Plugin
from areno.layers import GatedMLP, Head, RMSNorm, SandwichDecoder, SharedAttention
from areno.layers.sandwich import redraw_layer_scalars

PLUGIN = Plugin(
    model_types=("gemma4_unified_text",),
    roles={
        "Gemma4UnifiedRMSNorm": RMSNorm(),
        "Gemma4UnifiedTextAttention": SharedAttention(),
        "Gemma4UnifiedTextMLP": GatedMLP(),
        "Gemma4UnifiedTextDecoderLayer": SandwichDecoder(),
    },
    head=Head(softcap=lambda config: config.final_logit_softcapping),
    tiny=TINY
    | {"head_dim": 16, "global_head_dim": 32, "num_global_key_value_heads": 1, "attention_k_eq_v": True}
    | {"sliding_window": 32, "layer_types": ["sliding_attention", "full_attention"], "final_logit_softcapping": 5.0},
    redraw=redraw_layer_scalars,
)
