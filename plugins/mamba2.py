"""Mamba-2 and Codestral Mamba: nothing but mixers."""

from areno.engine.plugin import Plugin
from areno.layers import Head, RMSNorm
from areno.layers.mixers.mamba import Mamba2Mixer, redraw_mixers

PLUGIN = Plugin(
    model_types=("mamba2",),
    roles={
        "Mamba2RMSNorm": RMSNorm(),
        "Mamba2Mixer": Mamba2Mixer(),
    },
    head=Head(backbone="backbone"),
    lora_targets=("in_proj",),  # PEFT would not load an adapter on out_proj
    tiny={
        "vocab_size": 512, "hidden_size": 32, "num_hidden_layers": 2,
        "num_heads": 4, "head_dim": 16, "state_size": 16, "n_groups": 2, "chunk_size": 16,
        "time_step_limit": (0.002, 0.3),
    },
    redraw=redraw_mixers,
)  # fmt: skip
