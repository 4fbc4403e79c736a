"""Qwen3-MoE: Qwen3 with experts in place of some or all of its MLPs."""

from areno.engine.plugin import TINY, Plugin
from areno.layers import Experts, GatedMLP, Head, PreNormDecoder, RMSNorm, RotaryAttention
from areno.layers.routing import router_loss

PLUGIN = Plugin(
    model_types=("qwen3_moe",),
    roles={
        "Qwen3MoeRMSNorm": RMSNorm(),
        "Qwen3MoeAttention": RotaryAttention(qk_norm=True, window="sliding_window"),
        "Qwen3MoeMLP": GatedMLP(),
        "Qwen3MoeExperts": Experts(),
        "Qwen3MoeDecoderLayer": PreNormDecoder(),
    },
    head=Head(auxiliary_loss=router_loss),
    # PEFT would take a bare "down_proj" to mean the experts' as well.
    lora_targets=("q_proj", "k_proj", "v_proj", "o_proj", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"),
    expert_targets=("experts.gate_up_proj", "experts.down_proj"),
    tiny=TINY
    | {"num_hidden_layers": 3, "mlp_only_layers": [1], "head_dim": 32}
    | {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 24, "norm_topk_prob": True},
)
