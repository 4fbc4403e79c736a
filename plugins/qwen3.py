"""Qwen3: Llama with a norm on each query and key head."""

from areno.engine.plugin import TINY, Plugin
from areno.layers import GatedMLP, PreNormDecoder, RMSNorm, RotaryAttention

PLUGIN = Plugin(
    model_types=("qwen3",),
    roles={
        "Qwen3RMSNorm": RMSNorm(),
        "Qwen3Attention": RotaryAttention(qk_norm=True, window="sliding_window"),
        "Qwen3MLP": GatedMLP(),
        "Qwen3DecoderLayer": PreNormDecoder(),
    },
    tiny=TINY | {"head_dim": 32, "tie_word_embeddings": True},
)
