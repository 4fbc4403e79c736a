"""Hyper-connections, as the DeepSeek-V4 family has them: two sites a layer, and a final collapse."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from areno.layers.norm import epsilon
from areno.layers.role import Role, has_cache, role_of, stock
from areno.ops import mhc

BLOCK_LAYERS = 8
LAST_BLOCK_LAYERS = 2


def starts_block(layer: int, layers: int) -> bool:
    """Whether a layer keeps the streams that enter it. Those of every other site are rebuilt in the backward pass.

    A block is rebuilt all at once. The last comes first, while memory is at its fullest, so it is a short one.
    """
    return layers - layer == LAST_BLOCK_LAYERS or (layers - layer) % BLOCK_LAYERS == 0


def average(X: Tensor) -> Tensor:
    """The mean of the streams."""
    return mhc.apply_pre(X, X.new_full(X.shape[:-1], 1 / X.shape[-2], dtype=torch.float32))


def _count_objection(n: int) -> str | None:
    return None if n in mhc.STREAM_COUNTS else f"there are kernels for 2, 4 and 8 streams, and it has {n}"


@dataclass(frozen=True)
class HyperConnection(Role):
    """From the streams to (post, comb, the sublayer's input)."""

    name = "hyper-connection"

    sinkhorn: bool = True
    """Without it, as in hy_v4, there is no comb, and post has its own magnitude and an eps."""

    def objection(self, module: Any) -> str | None:
        return _count_objection(module.hc_mult)

    def forward(self, module: Any, hidden_streams: Tensor, keep: bool = True) -> tuple[Tensor, ...]:
        options = {"norm_eps": epsilon(module.input_norm), "eps": module.hc_eps, "keep": keep}
        if self.sinkhorn:
            options.update(iters=module.hc_sinkhorn_iters)
        else:
            options.update(post_mult=module.hc_post_magnitude, post_eps=module.hc_eps)
        u, post, comb = mhc.pre(hidden_streams, module.fn, module.scale, module.base, **options)
        return (post, comb, u) if self.sinkhorn else (post, u)


@dataclass(frozen=True)
class HyperHead(Role):
    """The final collapse, by learned weights."""

    name = "stream collapse"

    def objection(self, module: Any) -> str | None:
        return _count_objection(module.hc_mult)

    def forward(self, module: Any, x: Tensor) -> Tensor:
        norm_eps = epsilon(module.input_norm)
        return mhc.pre(x, module.hc_fn, module.hc_scale, module.hc_base, norm_eps=norm_eps, eps=module.eps)[0]


@dataclass(frozen=True)
class MeanHead(Role):
    """The final collapse, by the mean."""

    name = "stream collapse"

    def forward(self, module: Any, hidden_streams: Tensor) -> Tensor:
        fits = hidden_streams.shape[-2] in mhc.STREAM_COUNTS
        return average(hidden_streams) if fits else stock(module)(hidden_streams)


def attend(layer: Any, normed: Tensor, kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """The attention's output, then what else the layer returns: a sparse attention's chosen positions."""
    attended, _, *chosen = layer.self_attn(hidden_states=normed, **kwargs)
    return attended, *chosen


@dataclass(frozen=True)
class HyperDecoder(Role):
    """A decoder layer, replaced because both write-backs are inline in its forward."""

    name = "hyper-connected layer"

    attend: Callable[[Any, Tensor, dict[str, Any]], tuple[Any, ...]] = attend
    routes_by_token: bool = False
    """Whether the MLP takes `input_ids`, which the attention then does not."""

    def objection(self, module: Any) -> str | None:
        return _count_objection(module.attn_hc.hc_mult)

    def forward(self, module: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if args or has_cache(kwargs):
            return stock(module)(hidden_states, *args, **kwargs)
        routing = {"input_ids": kwargs.pop("input_ids", None)} if self.routes_by_token else {}
        config = next(child.config for child in module.modules() if hasattr(child, "config"))

        X = hidden_states
        u, post, comb = _enter(module.attn_hc, X, starts_block(module.self_attn.layer_idx, config.num_hidden_layers))
        attended, *others = self.attend(module, module.input_layernorm(u), kwargs)
        X = mhc.post(attended, X, post, comb)

        u, post, comb = _enter(module.ffn_hc, X, keep=False)
        X = mhc.post(module.mlp(module.post_attention_layernorm(u), **routing), X, post, comb)
        return (X, *others) if others else X


def _enter(site: Any, X: Tensor, keep: bool) -> tuple[Tensor, Tensor, Tensor | None]:
    post, *comb, u = site(X, keep=keep) if role_of(site) else site(X)
    return u, post, comb[0] if comb else None
