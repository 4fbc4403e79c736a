"""Bamba: Llama with a Mamba-2 mixer in place of attention in most layers."""

from dataclasses import dataclass
from typing import Any

from areno.engine.plugin import TINY, Plugin
from areno.layers import GatedMLP, Head, RMSNorm, RotaryAttention
from areno.layers.mixers.mamba import MIXER_TARGETS, Mamba2Mixer, redraw_mixers


@dataclass(frozen=True)
class BambaHead(Head):
    def objection(self, module: Any) -> str | None:
        return "its z-loss needs the logits of every token" if module.z_loss_coefficient else None


PLUGIN = Plugin(
    model_types=("bamba",),
    roles={
        "BambaRMSNorm": RMSNorm(),
        "BambaMixer": Mamba2Mixer(),
        "BambaAttention": RotaryAttention(),
        "BambaMLP": GatedMLP(),
    },
    head=BambaHead(),
    lora_targets=(*MIXER_TARGETS, *Plugin.lora_targets),
    tiny=TINY | {
        "attn_layer_indices": [1],
        "mamba_n_heads": 4, "mamba_d_head": 32, "mamba_n_groups": 2, "mamba_d_state": 16, "mamba_chunk_size": 16,
    },
    redraw=redraw_mixers,
)  # fmt: skip
