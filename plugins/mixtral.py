"""Mixtral: Mistral with experts in place of the MLP."""

from areno.engine.plugin import TINY, Plugin
from areno.layers import Experts, Head, PreNormDecoder, RMSNorm, RotaryAttention
from areno.layers.routing import router_loss

PLUGIN = Plugin(
    model_types=("mixtral",),
    roles={
        "MixtralRMSNorm": RMSNorm(),
        "MixtralAttention": RotaryAttention(window="config.sliding_window"),
        "MixtralExperts": Experts(),
        "MixtralDecoderLayer": PreNormDecoder(),
    },
    head=Head(auxiliary_loss=router_loss),
    expert_targets=("experts.gate_up_proj", "experts.down_proj"),
    tiny=TINY | {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 32},
)
