"""GLM-5-Next, as a text model: four residual streams. Its linear and sparse attention stay stock, so no packing."""

from typing import Any

from torch import Tensor

from areno.engine.plugin import TINY, Plugin
from areno.layers import Experts, GatedMLP, Head, HyperConnection, HyperDecoder, MeanHead, RMSNorm
from areno.layers.routing import router_loss
from areno.layers.streams.hyper_connection import attend
from areno.ops.activation import Gate

SPARSE_ONLY = ("position_ids", "position_embeddings", "past_key_values", "use_cache", "prev_topk_indices")


def attend_either_way(layer: Any, normed: Tensor, kwargs: dict[str, Any]) -> tuple[Any, ...]:
    if layer.block_type != "linear_attention":
        return attend(layer, normed, kwargs)
    return layer.self_attn(hidden_states=normed, **{key: kwargs[key] for key in kwargs if key not in SPARSE_ONLY}), None


PLUGIN = Plugin(
    model_types=("glm5_next",),
    roles={
        "Glm5NextTextRMSNorm": RMSNorm(),
        "Glm5NextTextMLP": GatedMLP(limit="swiglu_limit"),
        "Glm5NextTextExperts": Experts(lambda experts: Gate("silu", experts.swiglu_limit)),
        "Glm5NextTextHyperConnection": HyperConnection(),
        "Glm5NextTextHyperHead": MeanHead(),
        "Glm5NextTextDecoderLayer": HyperDecoder(attend_either_way),
    },
    head=Head(auxiliary_loss=router_loss),
    lora_targets=(
        *(f"self_attn.{name}_proj" for name in ("q", "k", "v", "o", "q_a", "q_b", "kv_b")),
        "kv_a_proj_with_mqa",
        # The vision tower's layers are called mlp.gate_proj and so on too, and text never reaches them.
        *(f"shared_experts.{name}_proj" for name in ("gate", "up", "down")),
    ),
    expert_targets=("experts.gate_up_proj", "experts.down_proj"),
    auto_class="AutoModelForImageTextToText",
    needs_masks=True,
    capturable=False,
    tiny={
        "text_config": TINY
        | {"layer_types": ["linear_attention", "deepseek_sparse_attention"], "mlp_layer_types": ["dense", "sparse"]}
        | {"num_key_value_heads": 4, "q_lora_rank": 32, "kv_lora_rank": 32, "qk_nope_head_dim": 16, "v_head_dim": 16}
        | {"linear_head_dim": 16, "linear_num_heads": 4}
        | {"index_kpool": 4, "index_n_heads": 2, "index_head_dim": 16, "index_topk": 128}
        | {"moe_intermediate_size": 32, "n_routed_experts": 4, "num_experts_per_tok": 2, "swiglu_limit": 1.5},
        "vision_config": {"depth": 1, "hidden_size": 32, "num_heads": 2, "intermediate_size": 32}
        | {"out_hidden_size": 64, "projection_intermediate_size": 32, "patch_size": 2, "image_size": 8},
    },
)
