"""Gemma 3 without its vision tower: Gemma 2 with a norm on each query and key head, and no cap on scores."""

from areno.engine.plugin import TINY, Plugin
from areno.layers import GatedMLP, Head, RMSNorm, RotaryAttention

PLUGIN = Plugin(
    model_types=("gemma3_text",),
    roles={
        "Gemma3RMSNorm": RMSNorm(offset=1.0),
        "Gemma3Attention": RotaryAttention(qk_norm=True, window="sliding_window"),
        "Gemma3MLP": GatedMLP(),
    },
    head=Head(softcap=lambda config: config.final_logit_softcapping),
    tiny=TINY
    | {
        "head_dim": 16,
        "query_pre_attn_scalar": 24,
        "final_logit_softcapping": 3.0,
        "sliding_window": 32,
        "layer_types": ["sliding_attention", "full_attention"],
    },
)
