"""Gemma 4's language model, dense or with experts: shared keys and values, and an embedding for each layer."""

from areno.engine.plugin import TINY, Plugin
from areno.layers import Experts, GatedMLP, Head, RMSNorm, SandwichDecoder, SharedAttention
from areno.layers.sandwich import redraw_layer_scalars

PLUGIN = Plugin(
    model_types=("gemma4_text",),
    roles={
        "Gemma4RMSNorm": RMSNorm(),
        "Gemma4TextAttention": SharedAttention(),
        "Gemma4TextMLP": GatedMLP(),
        "Gemma4TextExperts": Experts(),
        "Gemma4TextDecoderLayer": SandwichDecoder(),
    },
    head=Head(softcap=lambda config: config.final_logit_softcapping),
    lora_targets=(
        *("q_proj", "k_proj", "v_proj", "o_proj"),
        *(f"mlp.{name}_proj" for name in ("gate", "up", "down")),  # a bare "down_proj" would mean the experts' too
    ),
    expert_targets=("experts.gate_up_proj", "experts.down_proj"),
    host_tables=("embed_tokens_per_layer",),
    tiny=TINY
    | {"head_dim": 16, "global_head_dim": 32, "sliding_window": 32, "final_logit_softcapping": 5.0}
    | {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
    | {"vocab_size_per_layer_input": 512, "hidden_size_per_layer_input": 8}
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 24},
    redraw=redraw_layer_scalars,
)
