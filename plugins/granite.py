"""Granite: Llama with multipliers on the embeddings, the residual branches, the scores and the logits."""

from areno.engine.plugin import TINY, Plugin
from areno.layers import GatedMLP, Head, RMSNorm, RotaryAttention

PLUGIN = Plugin(
    model_types=("granite",),
    roles={
        "GraniteRMSNorm": RMSNorm(),
        "GraniteAttention": RotaryAttention(),
        "GraniteMLP": GatedMLP(),
    },
    head=Head(scale=lambda config: 1 / config.logits_scaling),
    tiny=TINY
    | {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "attention_multiplier": 0.125, "logits_scaling": 2.0},
)
