"""LFM2: short convolutions in most layers, and attention in the rest."""

from areno.engine.plugin import TINY, Plugin
from areno.layers import GatedMLP, PreNormDecoder, RMSNorm, RotaryAttention, ShortConvolution

PLUGIN = Plugin(
    model_types=("lfm2",),
    roles={
        "Lfm2RMSNorm": RMSNorm(),
        "Lfm2Attention": RotaryAttention(qk_norm=True, norms=("q_layernorm", "k_layernorm"), output="out_proj"),
        "Lfm2ShortConv": ShortConvolution(),
        "Lfm2MLP": GatedMLP(up=("w1", "w3"), down="w2", activation=None),
        "Lfm2DecoderLayer": PreNormDecoder(norms=("operator_norm", "ffn_norm"), mixer="conv", mlp="feed_forward"),
    },
    lora_targets=("q_proj", "k_proj", "v_proj", "in_proj", "out_proj", "w1", "w2", "w3"),
    tiny=TINY | {"layer_types": ["conv", "full_attention"], "conv_bias": True, "block_multiple_of": 32},
)
