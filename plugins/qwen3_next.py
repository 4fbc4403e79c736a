"""Qwen3-Next: gated attention or linear attention, then experts."""

from areno.engine.plugin import TINY, Plugin
from areno.layers import Experts, GatedDeltaNet, GatedMLP, Head, PreNormDecoder, RMSNorm, RotaryAttention
from areno.layers.mixers.delta_net import redraw_mixers
from areno.layers.routing import router_loss

PLUGIN = Plugin(
    model_types=("qwen3_next",),
    roles={
        "Qwen3NextRMSNorm": RMSNorm(offset=1.0),
        "Qwen3NextAttention": RotaryAttention(qk_norm=True, output_gate=True),
        "Qwen3NextGatedDeltaNet": GatedDeltaNet(qkvz=("in_proj_qkvz",), ba=("in_proj_ba",), by_key_head=True),
        "Qwen3NextDecoderLayer": PreNormDecoder(),
        "Qwen3NextMLP": GatedMLP(),
        "Qwen3NextExperts": Experts(),
    },
    head=Head(auxiliary_loss=router_loss),
    lora_targets=(
        *("q_proj", "k_proj", "v_proj", "o_proj", "in_proj_qkvz", "out_proj"),
        # PEFT would take a bare "down_proj" to mean the routed experts' as well.
        *(f"{block}.{name}_proj" for block in ("mlp", "shared_expert") for name in ("gate", "up", "down")),
    ),
    expert_targets=("experts.gate_up_proj", "experts.down_proj"),
    tiny=TINY
    | {"head_dim": 32, "layer_types": ["linear_attention", "full_attention"]}
    | {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
    | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "shared_expert_intermediate_size": 32},
    redraw=redraw_mixers,
)
