"""Granite 4: Mamba-2 mixers and some attention, each followed by an MLP, with or without experts beside it."""

from areno.engine.plugin import TINY, Plugin
from areno.layers import Experts, GatedMLP, Head, RMSNorm, RotaryAttention
from areno.layers.mixers.mamba import MIXER_TARGETS, Mamba2Mixer, redraw_mixers
from areno.layers.routing import router_loss

PLUGIN = Plugin(
    model_types=("granitemoehybrid",),
    roles={
        "GraniteMoeHybridRMSNorm": RMSNorm(),
        "GraniteMoeHybridMambaLayer": Mamba2Mixer(),
        "GraniteMoeHybridAttention": RotaryAttention(),
        "GraniteMoeHybridMLP": GatedMLP(up=("input_linear",), down="output_linear", activation="activation"),
        "GraniteMoeHybridExperts": Experts(),
    },
    head=Head(scale=lambda config: 1 / config.logits_scaling, auxiliary_loss=router_loss),
    lora_targets=(*MIXER_TARGETS, "q_proj", "k_proj", "v_proj", "o_proj", "input_linear", "output_linear"),
    expert_targets=("experts.gate_up_proj", "experts.down_proj"),
    tiny=TINY | {
        "layer_types": ["linear_attention", "full_attention"],
        "mamba_n_heads": 4, "mamba_d_head": 32, "mamba_n_groups": 2, "mamba_d_state": 16, "mamba_chunk_size": 16,
        "intermediate_size": 32, "shared_intermediate_size": 64, "num_local_experts": 4, "num_experts_per_tok": 2,
        "embedding_multiplier": 3.0, "logits_scaling": 2.0, "residual_multiplier": 0.5, "attention_multiplier": 0.125,
    },
    redraw=redraw_mixers,
)  # fmt: skip
