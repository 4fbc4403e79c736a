"""Multi-head latent attention, in which the keys and values of all heads come from one narrow vector."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from areno.layers.attention.roles import RotaryAttention
from areno.layers.linear import project
from areno.layers.role import too_wide
from areno.ops.attention import LARGEST_HEAD
from areno.ops.rotary import rope
from areno.ops.rotary.reference import Heads


@dataclass(frozen=True)
class LatentAttention(RotaryAttention):
    """Only the end of a query or key is rotated, and all heads share that end of the key. Values have their own width.

    The queries pass through a latent too, unless the module has `q_proj`.
    """

    name = "latent attention"

    def caveat(self, module: Any) -> str | None:
        return too_wide(max(module.qk_head_dim, module.v_head_dim), LARGEST_HEAD)

    def projections(self, module: Any) -> list[nn.Module]:
        return [module.q_proj if module.q_lora_rank is None else module.q_a_proj, module.kv_a_proj_with_mqa]

    def heads(self, module: Any, hidden: Tensor, tables: Any, kwargs: dict[str, Any]) -> Heads:
        plain, rotated, count = module.qk_nope_head_dim, module.qk_rope_head_dim, module.num_heads
        widths = [module.q_lora_rank or count * (plain + rotated), module.kv_lora_rank, rotated]
        q, latent, k_end = project(hidden, *self.projections(module)).split(widths, -1)
        if module.q_lora_rank is not None:
            q = project(module.q_a_layernorm(q), module.q_b_proj)
        q, q_end = q.unflatten(-1, (count, -1)).split([plain, rotated], -1)
        kv = project(module.kv_a_layernorm(latent), module.kv_b_proj)
        k, v = kv.unflatten(-1, (count, -1)).split([plain, module.v_head_dim], -1)

        ends = torch.cat([q_end, k_end.unsqueeze(-2)], -2)
        if module.config.rope_interleave:  # scores stay the same when queries and keys are reordered alike
            ends = ends.unflatten(-1, (-1, 2)).mT.flatten(-2)
        q_end, k_end = rope(ends, *tables).split([count, 1], -2)
        return Heads(torch.cat([q, q_end], -1), torch.cat([k, k_end.expand_as(q_end)], -1), v, None)
