"""Gemma 4's decoder layer, which has a norm before each branch and another after it."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from areno.layers.backbone import by_name
from areno.layers.linear import frozen_projection
from areno.layers.norm import add_and_norm, norm_and_add
from areno.layers.reads import where_read
from areno.layers.role import Role, has_cache, stock
from areno.ops.backend import compute_dtype
from areno.ops.lora import lora_linear
from areno.ops.rebuild import rebuildable


@dataclass(frozen=True)
class SandwichDecoder(Role):
    """x + norm(branch(norm(x))) for the attention and the MLP, a third branch for the layer's own embedding of the
    token if it has one, and then all times `layer_scalar`. Each closing norm does the add that follows it.
    """

    name = "sandwich layer"

    def forward(self, module: Any, *args: Any, **kwargs: Any) -> Tensor:
        kwargs = by_name(module, args, kwargs)
        if has_cache(kwargs):
            return stock(module)(**kwargs)
        normed, stream = add_and_norm(module.input_layernorm, kwargs.pop("hidden_states"))
        embedding = kwargs.pop("per_layer_input", None)
        attended, _ = module.self_attn(hidden_states=normed, **kwargs)
        inputs = (attended, stream) if embedding is None else (attended, stream, embedding)
        return where_read(module, kwargs.get("documents"), partial(_after_attention, module), *inputs)


def _after_attention(module: Any, attended: Tensor, stream: Tensor, embedding: Tensor | None = None) -> Tensor:
    stream = norm_and_add(module.post_attention_layernorm, attended, stream)

    normed, stream = add_and_norm(module.pre_feedforward_layernorm, stream)
    branch, closing = module.mlp(normed), module.post_feedforward_layernorm
    if getattr(module, "enable_moe_block", False):
        branch = norm_and_add(module.post_feedforward_layernorm_1, branch, _experts(module, stream))

    if embedding is not None:
        stream = norm_and_add(closing, branch, stream)
        gated = module.act_fn(module.per_layer_input_gate(stream)) * embedding
        branch = _widened(gated, module.per_layer_projection)
        closing = module.post_per_layer_input_norm
    return norm_and_add(closing, branch, stream, getattr(module, "layer_scalar", None))


def _widened(x: Tensor, layer: nn.Module) -> Tensor:
    """layer(x), which is ten times as wide as x. If the layer is frozen, the closing norm keeps x instead."""
    projection = frozen_projection(layer)
    if projection is None or projection.adapters:
        return layer(x)
    x, widen = x.to(compute_dtype(x)), partial(lora_linear, projection=projection)
    return rebuildable(widen(x), widen, x)


def _experts(layer: Any, stream: Tensor) -> Tensor:
    """They run beside the dense MLP, between norms of their own."""
    tokens = stream.flatten(0, -2)
    _, weights, chosen = layer.router(tokens)
    mixed = layer.experts(layer.pre_feedforward_layernorm_2(tokens), chosen, weights)
    return layer.post_feedforward_layernorm_2(mixed.view_as(stream))


def redraw_layer_scalars(model: nn.Module) -> None:
    """For a plugin's tiny model. They are buffers, and start at 1."""
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.copy_(0.5 + torch.rand(()))
