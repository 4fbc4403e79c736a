"""GPT-NeoX and Pythia: an MLP without a gate, and LayerNorm, which PyTorch already fuses."""

from areno.engine.plugin import TINY, Plugin
from areno.layers import MLP, Attention, Head

PLUGIN = Plugin(
    model_types=("gpt_neox",),
    roles={
        "GPTNeoXAttention": Attention(),
        "GPTNeoXMLP": MLP(up=("dense_h_to_4h",), down="dense_4h_to_h", activation="act"),
    },
    head=Head(backbone="gpt_neox"),
    lora_targets=("query_key_value", "dense", "dense_h_to_4h", "dense_4h_to_h"),
    tiny=TINY | {"num_key_value_heads": 4},
)
