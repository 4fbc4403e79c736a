"""Zamba2: Mamba-2 layers, some with a transformer block in front. Those blocks share their weights."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from areno.engine.plugin import TINY, Plugin
from areno.layers import Attention, GatedMLP, RMSNorm
from areno.layers.linear import project, project_gated
from areno.layers.mixers.mamba import MIXER_TARGETS, Mamba2Mixer, redraw_mixers
from areno.layers.mlp import activation_name
from areno.layers.role import can_bypass, stock
from areno.ops.activation import Gate


@dataclass(frozen=True)
class SharedMLP(GatedMLP):
    """Each use of the shared MLP adds a low-rank term of its own to gate and up."""

    up: tuple[str, ...] = ("gate_up_proj",)

    def forward(self, module: Any, hidden_states: Tensor, layer_idx: int | None = None) -> Tensor:
        activation = activation_name(module.act_fn)
        if activation is None or not can_bypass(module.act_fn):
            return stock(module)(hidden_states, layer_idx)
        own = module.gate_up_proj_adapter_list[module.layer_dic[layer_idx]]
        gate_up = project(hidden_states, module.gate_up_proj) + own(hidden_states)
        return project_gated(gate_up, Gate(activation), module.down_proj)


PLUGIN = Plugin(
    model_types=("zamba2",),
    roles={
        "Zamba2RMSNorm": RMSNorm(),
        "Zamba2MambaMixer": Mamba2Mixer(),
        "Zamba2Attention": Attention(),
        "Zamba2MLP": SharedMLP(),
    },
    # Not the shared blocks: each use would get an adapter of its own, and one weight cannot merge several.
    lora_targets=(*MIXER_TARGETS, "linear"),
    tiny=TINY | {
        "hidden_size": 32, "num_key_value_heads": 4, "layers_block_type": ["hybrid", "hybrid"],
        "n_mamba_heads": 4, "mamba_ngroups": 2, "mamba_d_state": 16, "chunk_size": 16,
        "adapter_rank": 8, "use_shared_attention_adapter": True, "use_mem_rope": True,
    },
    redraw=redraw_mixers,
)  # fmt: skip
