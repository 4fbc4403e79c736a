"""Ministral 3, the language model of Mistral 3: Mistral, with queries that grow beyond the original context."""

from typing import Any

from torch import Tensor

from areno.engine.plugin import TINY, Plugin
from areno.layers import GatedMLP, PreNormDecoder, RMSNorm, RotaryAttention


def query_scale(attention: Any, positions: Tensor) -> Tensor:
    rope = attention.config.rope_parameters
    return 1 + rope["llama_4_scaling_beta"] * (positions // rope["original_max_position_embeddings"]).log1p()


PLUGIN = Plugin(
    model_types=("ministral3",),
    roles={
        "Ministral3RMSNorm": RMSNorm(),
        "Ministral3Attention": RotaryAttention(window="config.sliding_window", query_scale=query_scale),
        "Ministral3MLP": GatedMLP(),
        "Ministral3DecoderLayer": PreNormDecoder(),
    },
    tiny=TINY
    | {"head_dim": 32, "sliding_window": 48}
    | {
        "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e6, "factor": 32.0}
        | {"original_max_position_embeddings": 16, "llama_4_scaling_beta": 0.1}
    },
)
