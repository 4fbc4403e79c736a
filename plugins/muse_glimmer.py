"""Muse Glimmer's language model: four norms in a layer, and gated attention that rotates in some layers only."""

from areno.engine.plugin import TINY, Plugin
from areno.layers import GatedMLP, Head, RMSNorm, RotaryAttention, SandwichDecoder

PLUGIN = Plugin(
    model_types=("muse_glimmer_text",),
    roles={
        "MuseGlimmerRMSNorm": RMSNorm(),
        "MuseGlimmerTextCenteredRMSNorm": RMSNorm(offset=1.0),
        "MuseGlimmerTextAttention": RotaryAttention(
            qk_norm=True,
            norms=("qk_norm", "qk_norm"),
            query_scale=lambda attention, positions: attention.qk_scale_factor,
            window="sliding_window",
            gate="gate_proj",
        ),
        "MuseGlimmerTextMLP": GatedMLP(),
        "MuseGlimmerTextDecoderLayer": SandwichDecoder(),
    },
    head=Head(scale=lambda config: config.output_multiplier, softcap=lambda config: config.final_logit_softcapping),
    tiny=TINY
    | {"head_dim": 32, "sliding_window": 32, "layer_types": ["sliding_attention", "full_attention"]}
    | {"layer_rope_theta": [1e4, 0], "output_multiplier": 0.5, "final_logit_softcapping": 5.0},
)
