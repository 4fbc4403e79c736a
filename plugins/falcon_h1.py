"""Falcon-H1: a Mamba-2 mixer beside attention in every layer, and a constant multiplier on almost everything."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from areno.engine.plugin import TINY, Plugin
from areno.layers import Attention, GatedMLP, Head, RMSNorm
from areno.layers.mixers.mamba import Mamba2Mixer, redraw_mixers
from areno.layers.role import can_bypass, stock


@dataclass(frozen=True)
class ScaledMLP(GatedMLP):
    """d · down(activation(g · gate(x)) · up(x)). Without biases that is the usual MLP of g x, times d / g."""

    def objection(self, module: Any) -> str | None:
        return "its projections have biases" if module.config.mlp_bias else super().objection(module)

    def forward(self, module: Any, hidden_states: Tensor) -> Tensor:
        if not all(map(can_bypass, module.children())):
            return stock(module)(hidden_states)
        out = super().forward(module, hidden_states * module.gate_multiplier)
        return out * (module.down_multiplier / module.gate_multiplier)


PLUGIN = Plugin(
    model_types=("falcon_h1",),
    roles={
        "FalconH1RMSNorm": RMSNorm(),
        "FalconH1Mixer": Mamba2Mixer(multipliers=True),
        "FalconH1Attention": Attention(),
        "FalconH1MLP": ScaledMLP(),
    },
    head=Head(scale=lambda config: config.lm_head_multiplier),
    lora_targets=("in_proj", *Plugin.lora_targets),  # PEFT would not load an adapter on out_proj
    tiny=TINY | {
        "num_hidden_layers": 1, "mamba_rms_norm": True, "mamba_norm_before_gate": False, "mamba_d_ssm": 64,
        "mamba_n_heads": 4, "mamba_d_head": 16, "mamba_n_groups": 2, "mamba_d_state": 16, "mamba_chunk_size": 16,
        "embedding_multiplier": 2.0, "lm_head_multiplier": 0.5, "mlp_multipliers": [0.8, 0.6], "key_multiplier": 0.7,
        "attention_in_multiplier": 0.9, "attention_out_multiplier": 0.75,
        "ssm_in_multiplier": 1.25, "ssm_out_multiplier": 0.85, "ssm_multipliers": [0.9, 0.8, 1.2, 1.1, 0.7],
    },
    redraw=redraw_mixers,
)  # fmt: skip
