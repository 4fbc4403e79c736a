"""LFM3: LFM2 with sliding windows, a gate on each attention head, and norms after the sublayers too."""

from areno.engine.plugin import TINY, Plugin
from areno.layers import GatedMLP, RMSNorm, RotaryAttention, ShortConvolution

PLUGIN = Plugin(
    model_types=("lfm3",),
    roles={
        "Lfm3RMSNorm": RMSNorm(),
        "Lfm3Attention": RotaryAttention(qk_norm=True, window="sliding_window", gate="g_proj"),
        "Lfm3ShortConv": ShortConvolution(),
        "Lfm3MLP": GatedMLP(up=("w1", "w3"), down="w2", activation=None),
    },
    lora_targets=("q_proj", "k_proj", "v_proj", "o_proj", "in_proj", "out_proj", "w1", "w2", "w3"),
    tiny=TINY
    | {"num_hidden_layers": 3, "layer_types": ["conv", "sliding_attention", "full_attention"]}
    | {"head_dim": 32, "sliding_window": 32, "conv_L_cache": 7},
)
