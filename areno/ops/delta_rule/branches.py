"""`gated_delta_rule` in a row of trees, laid out in tiles (`areno.ops.branches`)."""

import torch
from torch import Tensor

from areno.ops.backend import use_triton_products
from areno.ops.branches import Tiles
from areno.ops.delta_rule import LARGEST_HEAD, reference


def delta_rule_along_branches(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, tiles: Tiles) -> Tensor:
    """With `normalize_qk`, on one row of slots. In those without a token, g and beta must be next to 0."""
    options = reference.Options(q.shape[3] ** -0.5, normalize_qk=True)
    if use_triton_products(q) and max(q.shape[3], v.shape[3]) <= LARGEST_HEAD:
        from areno.ops.delta_rule.fused import fused_delta_rule

        no_borders = q.new_zeros(q.shape[:2], dtype=torch.int32)  # so all but the walks are a packed row's binaries
        return fused_delta_rule(q, k, v, g, beta, None, no_borders, options, False, tiles)[0]
    return reference.gated_delta_rule(q, k, v, g, beta, None, None, options, tiles)[0]
