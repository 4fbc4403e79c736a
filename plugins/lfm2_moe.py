"""LFM2 with experts in all but its first layers."""

from areno.engine.plugin import TINY, Plugin
from areno.layers import Experts, GatedMLP, PreNormDecoder, RMSNorm, RotaryAttention, ShortConvolution
from areno.ops.activation import Gate

PLUGIN = Plugin(
    model_types=("lfm2_moe",),
    roles={
        "Lfm2MoeRMSNorm": RMSNorm(),
        "Lfm2MoeAttention": RotaryAttention(qk_norm=True, norms=("q_layernorm", "k_layernorm"), output="out_proj"),
        "Lfm2MoeShortConv": ShortConvolution(),
        "Lfm2MoeMLP": GatedMLP(up=("w1", "w3"), down="w2", activation=None),
        "Lfm2MoeExperts": Experts(lambda experts: Gate("silu")),
        "Lfm2MoeDecoderLayer": PreNormDecoder(norms=("operator_norm", "ffn_norm"), mixer="conv", mlp="feed_forward"),
    },
    lora_targets=("q_proj", "k_proj", "v_proj", "in_proj", "out_proj", *(f"feed_forward.w{i}" for i in (1, 2, 3))),
    expert_targets=("experts.gate_up_proj", "experts.down_proj"),
    tiny=TINY
    | {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1}
    | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24},
)
