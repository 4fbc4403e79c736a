"""OLMo 2: norms after the sublayers, and on the whole of q and of k."""

from areno.engine.plugin import TINY, Plugin
from areno.layers import GatedMLP, RMSNorm, RotaryAttention

PLUGIN = Plugin(
    model_types=("olmo2",),
    roles={
        "Olmo2RMSNorm": RMSNorm(),
        "Olmo2Attention": RotaryAttention(qk_norm=True),
        "Olmo2MLP": GatedMLP(),
    },
    tiny=TINY,
)
