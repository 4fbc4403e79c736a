"""Published models' configs, where they differ from transformers' defaults, and the layers that LoRA adapts."""

from typing import Any, NamedTuple

ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
MLP = ("gate_proj", "up_proj", "down_proj")
DELTA_NET = ("in_proj_qkv", "in_proj_z", "out_proj")


class Shape(NamedTuple):
    config: dict[str, Any]
    targets: tuple[str, ...] = ATTENTION + MLP


def config(model_type: str, vocabulary: int, layers: int, width: int, tied: bool, **others: Any) -> dict[str, Any]:
    sizes = {"vocab_size": vocabulary, "num_hidden_layers": layers, "hidden_size": width, "tie_word_embeddings": tied}
    return {"model_type": model_type, **sizes, **others}


def heads(queries: int, keys: int, dim: int) -> dict[str, int]:
    attention = {"num_attention_heads": queries, "num_key_value_heads": keys, "head_dim": dim}
    return attention | {"max_position_embeddings": 131072}


QWEN_3_5 = {
    "linear_num_key_heads": 16, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
    "rope_parameters": {
        "rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25,
        "mrope_interleaved": True, "mrope_section": [11, 11, 10],
    },
}  # fmt: skip

SHAPES = {
    "smollm2-135m": Shape(config("llama", 49152, 30, 576, True, **heads(9, 3, 64), intermediate_size=1536)),
    "llama-1b": Shape(config("llama", 128256, 16, 2048, True, **heads(32, 8, 64), intermediate_size=8192)),
    "llama-8b": Shape(config("llama", 128256, 32, 4096, False, **heads(32, 8, 128), intermediate_size=14336)),
    "mamba2-370m": Shape(
        config("mamba2", 50288, 48, 1024, True, num_heads=32, head_dim=64, state_size=128, n_groups=1, chunk_size=256),
        ("in_proj",),  # PEFT refuses out_proj
    ),
    "qwen3.5-0.8b": Shape(
        config("qwen3_5_text", 248320, 24, 1024, True, **heads(8, 2, 256), **QWEN_3_5,
               linear_num_value_heads=16, intermediate_size=3584),
        ATTENTION + MLP + DELTA_NET,
    ),
    "qwen3.5-4b": Shape(
        config("qwen3_5_text", 248320, 32, 2560, True, **heads(16, 4, 256), **QWEN_3_5,
               linear_num_value_heads=32, intermediate_size=9216),
        ATTENTION + MLP + DELTA_NET,
    ),
    "qwen3.5-35b-a3b": Shape(
        config("qwen3_5_moe_text", 248320, 40, 2048, False, **heads(16, 2, 256), **QWEN_3_5,
               linear_num_value_heads=32, num_experts=256, num_experts_per_tok=8, moe_intermediate_size=512,
               shared_expert_intermediate_size=512),
        ATTENTION + DELTA_NET,
    ),
    "qwen3-30b-a3b": Shape(
        config("qwen3_moe", 151936, 48, 2048, False, **heads(32, 4, 128),
               num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768, norm_topk_prob=True),
        ATTENTION,
    ),
    "gpt-oss-20b": Shape(
        config("gpt_oss", 201088, 24, 2880, False, **heads(64, 8, 64),
               num_local_experts=32, num_experts_per_tok=4, intermediate_size=2880, sliding_window=128),
        ATTENTION,
    ),
    "gemma4-e4b": Shape(
        config("gemma4_text", 262144, 42, 2560, True, **heads(8, 2, 256), global_head_dim=512,
               intermediate_size=10240, sliding_window=512, num_kv_shared_layers=18, final_logit_softcapping=30.0,
               hidden_size_per_layer_input=256, vocab_size_per_layer_input=262144),
    ),
}  # fmt: skip

TOWERS = {
    "qwen3.5-0.8b": {
        "depth": 12, "hidden_size": 768, "intermediate_size": 3072, "num_heads": 12, "patch_size": 16,
        "spatial_merge_size": 2, "temporal_patch_size": 2, "num_position_embeddings": 2304,
    },
}  # fmt: skip
TINY_TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}

TINY = {
    "num_hidden_layers": 4, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2,
    "num_key_value_heads": 1, "num_heads": 2, "state_size": 16, "linear_num_key_heads": 1, "linear_num_value_heads": 2,
    "num_experts": 8, "num_local_experts": 4, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 64,
    "sliding_window": 16, "chunk_size": 16, "num_kv_shared_layers": 0, "hidden_size_per_layer_input": 16,
}  # fmt: skip
"""What `--tiny` makes of the sizes that a config has."""
