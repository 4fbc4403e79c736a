"""Nemotron-H: each layer is one of a Mamba-2 mixer, attention without rotation, an MLP without a gate, or experts."""

from areno.engine.plugin import TINY, Plugin
from areno.layers import MLP, RMSNorm, RotaryAttention
from areno.layers.mixers.mamba import Mamba2Mixer, redraw_mixers

PLUGIN = Plugin(
    model_types=("nemotron_h",),
    roles={
        "NemotronHRMSNorm": RMSNorm(),
        "NemotronHMamba2Mixer": Mamba2Mixer(),
        "NemotronHAttention": RotaryAttention(),
        "NemotronHMLP": MLP(),
    },
    lora_targets=("in_proj", *Plugin.lora_targets),  # PEFT would not load an adapter on out_proj
    capturable=False,  # the routed experts are left to transformers
    tiny={key: value for key, value in TINY.items() if key != "num_hidden_layers"} | {
        "layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"], "head_dim": 16,
        "mamba_num_heads": 4, "mamba_head_dim": 16, "ssm_state_size": 16, "n_groups": 2, "chunk_size": 16,
        "moe_intermediate_size": 32, "moe_shared_expert_intermediate_size": 32, "n_routed_experts": 4,
    },
    redraw=redraw_mixers,
)  # fmt: skip
