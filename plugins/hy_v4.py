"""HY-V4: four residual streams that are written to but never mixed. Its sparse attention stays stock."""

from areno.engine.plugin import TINY, Plugin
from areno.layers import Experts, GatedMLP, HyperConnection, HyperDecoder, HyperHead, RMSNorm
from areno.ops.activation import Gate

PLUGIN = Plugin(
    model_types=("hy_v4",),
    roles={
        "HYV4RMSNorm": RMSNorm(),
        "HYV4MLP": GatedMLP(),
        "HYV4Experts": Experts(lambda experts: Gate("silu", experts.swiglu_limit)),
        "HYV4HyperConnection": HyperConnection(sinkhorn=False),
        "HYV4HyperHead": HyperHead(),
        "HYV4DecoderLayer": HyperDecoder(),
    },
    lora_targets=(
        *("q_proj", "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"),
        *(f"{block}.{name}_proj" for block in ("mlp", "shared_experts") for name in ("gate", "up", "down")),
    ),
    expert_targets=("experts.gate_up_proj", "experts.down_proj"),
    needs_masks=True,
    capturable=False,
    tiny=TINY
    | {"num_key_value_heads": 4, "q_lora_rank": 32, "kv_lora_rank": 32}
    | {"qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16}
    | {"index_n_heads": 2, "index_head_dim": 16, "index_topk": 256}
    | {"moe_intermediate_size": 32, "n_routed_experts": 4, "num_experts_per_tok": 2}
    | {"swiglu_limit": 1.5, "hc_magnitude": 1.5},
)
