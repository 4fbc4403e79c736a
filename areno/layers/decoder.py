"""Decoder layers, replaced so that their residual adds happen inside the norms that follow them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from areno.layers import mlp
from areno.layers.norm import add_and_norm
from areno.layers.reads import where_read
from areno.layers.role import Role, has_cache, role_of, stock
from areno.ops import stash


@dataclass(frozen=True)
class PreNormDecoder(Role):
    """x + mixer(norm(x)), then x + mlp(norm(x)), where the mixer is `self_attn` unless the layer has another."""

    name = "decoder layer"

    norms: tuple[str, str] = ("input_layernorm", "post_attention_layernorm")
    mixer: str = "linear_attn"
    """What some layers have in place of attention."""
    mlp: str = "mlp"

    def forward(self, module: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if args or has_cache(kwargs):
            return stock(module)(hidden_states, *args, **kwargs)
        first, second = (getattr(module, name) for name in self.norms)
        normed, stream = add_and_norm(first, hidden_states)
        if hasattr(module, self.mixer):
            mixed = getattr(module, self.mixer)(hidden_states=normed, **kwargs)
        else:
            mixed, _ = module.self_attn(hidden_states=normed, **kwargs)
        block = getattr(module, self.mlp)

        def feed_forward(mixed: Tensor, stream: Tensor) -> Tensor:
            normed, stream = add_and_norm(second, mixed, stream)
            return stream + block(normed)

        def finish(mixed: Tensor, stream: Tensor) -> Tensor:
            # A router's balancing loss needs all the tokens at once, so only a dense MLP is split.
            is_split = stream.shape[:-1].numel() > mlp.TILE_TOKENS and isinstance(role_of(block), mlp.MLP)
            if is_split and (layer := stash.current()):
                return _recomputed_in_tiles(feed_forward, mixed, stream, is_needed=not layer.is_recomputing)
            return feed_forward(mixed, stream)

        return where_read(module, kwargs.get("documents"), finish, mixed, stream)


def _recomputed_in_tiles(end: Callable[..., Tensor], mixed: Tensor, stream: Tensor, *, is_needed: bool) -> Tensor:
    """The end of a checkpointed layer, with a checkpoint for each tile, so that only one tile's activations exist.

    The layer's second run has only to hand those checkpoints their inputs. Nobody reads its output, so it skips the
    work, and each tile is computed twice in all, not three times.
    """
    tiles = zip(*(x.reshape(1, -1, x.shape[-1]).split(mlp.TILE_TOKENS, 1) for x in (mixed, stream)), strict=True)
    outputs = [checkpoint(end if is_needed else lambda x, _: x, *tile, use_reentrant=False) for tile in tiles]
    return torch.cat(outputs, 1).view_as(stream)
