"""Gemma 2: four norms a layer, each scaling by 1 + weight, and soft caps on scores and logits."""

from areno.engine.plugin import TINY, Plugin
from areno.layers import GatedMLP, Head, RMSNorm, RotaryAttention

PLUGIN = Plugin(
    model_types=("gemma2",),
    roles={
        "Gemma2RMSNorm": RMSNorm(offset=1.0),
        "Gemma2Attention": RotaryAttention(window="sliding_window", softcap="attn_logit_softcapping"),
        "Gemma2MLP": GatedMLP(),
    },
    head=Head(softcap=lambda config: config.final_logit_softcapping),
    tiny=TINY
    | {
        "head_dim": 16,
        "query_pre_attn_scalar": 24,
        "final_logit_softcapping": 3.0,
        "sliding_window": 32,
        "layer_types": ["sliding_attention", "full_attention"],
        "attn_logit_softcapping": 2.0,
        "attn_implementation": "eager",
    },
)
