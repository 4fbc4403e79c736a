"""The wrappers that are tested and documented, each with the config of its towers at a tiny size.

Training does not read this table: any wrapper takes its language model's plugin.
"""

from typing import Any

_VIT = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 2}
_QWEN = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64, "patch_size": 2}
_QWEN_3 = {"vision_config": _QWEN | {"num_position_embeddings": 16}}
_QWEN_3_VL = {"vision_config": _QWEN_3["vision_config"] | {"deepstack_visual_indexes": [0]}}

WRAPPERS: dict[str, tuple[str, dict[str, Any]]] = {
    "gemma3": (
        "gemma3_text",
        {"vision_config": _VIT | {"image_size": 8, "vision_use_head": False}, "mm_tokens_per_image": 4},
    ),
    "gemma4": (
        "gemma4_text",
        {
            "vision_config": _VIT
            | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 16, "use_clipped_linears": True},
            "audio_config": {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
            | {"output_proj_dims": 32, "use_clipped_linears": True},
        },
    ),
    "gemma4_unified": (
        "gemma4_unified_text",
        {
            "vision_config": {"patch_size": 2, "mm_embed_dim": 32, "mm_posemb_size": 16, "output_proj_dims": 32},
            "audio_config": {"audio_embed_dim": 32},
        },
    ),
    "idefics3": ("llama", {"vision_config": _VIT | {"image_size": 8}, "pad_token_id": 0}),
    "mistral3": ("ministral3", {"vision_config": _VIT | {"model_type": "pixtral", "image_size": 8, "head_dim": 16}}),
    "muse_glimmer": (
        "muse_glimmer_text",
        {"vision_config": _VIT | {"pos_emb_height": 4, "pos_emb_width": 4}}
        | {"out_hidden_size": 128, "projector_hidden_size": 32},
    ),
    "qwen2_5_vl": ("qwen2_5_vl_text", {"vision_config": _QWEN | {"window_size": 8, "fullatt_block_indexes": [0]}}),
    "qwen3_5": ("qwen3_5_text", _QWEN_3),
    "qwen3_5_moe": ("qwen3_5_moe_text", _QWEN_3),
    "qwen3_vl": ("qwen3_vl_text", _QWEN_3_VL),
    "qwen3_vl_moe": ("qwen3_vl_moe_text", _QWEN_3_VL),
    "qwen4": ("qwen4_text", _QWEN_3),
    "qwen4_exp": ("qwen4_exp_text", _QWEN_3),
    "qwen4_moe": ("qwen4_moe_text", _QWEN_3),
}
"""By model type: that of the language model, and the rest of the config."""
