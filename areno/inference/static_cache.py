"""Lets `generate` replay its one-token forward pass, for which its cache must have fixed shapes.

With a static cache transformers would hand the step to `torch.compile`, which takes a minute or more for each new
shape. Recording a graph takes as long as one step, so each call of `generate` can record its own.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.cache_utils import Cache, StaticCache, StaticLayer, StaticSlidingWindowLayer
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from areno import compat
from areno.engine.replay import Replayed
from areno.ops.backend import compute_dtype

DECODING = "areno_decoding"


def can_replay(model: Any) -> bool:
    """Whether a transformers model is on a GPU, and keeps no state between steps but keys and values."""
    if model.device.type != "cuda" or not compat.decodes_with_fixed_shapes(model):
        return False
    if model.is_remote_code() or not model.is_backend_compatible():  # its attention may go by the implementation's name
        return False
    if any(isinstance(module, FSDPModule) for module in model.modules()):
        return False
    return all(type(layer) in (StaticLayer, StaticSlidingWindowLayer) for layer in StaticCache(model.config, 1).layers)


def static_cache(model: Any, length: int) -> Cache:
    """Room for `length` tokens in every layer.

    A sliding layer's own cache counts its tokens in Python, which a graph would not repeat. Its mask keeps the window.
    """
    return _OneDtypeCache(layers=[StaticLayer(length) for _ in StaticCache(model.config, 1).layers])


class _OneDtypeCache(Cache):
    """Under autocast, keys and values can come in two dtypes, as after a float32 adapter on one of them."""

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        dtype = compute_dtype(keys)
        return super().update(keys.to(dtype), values.to(dtype), *args, **kwargs)


@contextmanager
def replaying(model: Any) -> Iterator[None]:
    """Inside, `model.generate` with a `static_cache` replays its steps."""
    attention = compat.attention_name(model.config)
    model.get_compiled_call = lambda config: Replayed(model)
    if attention == "sdpa":
        compat.set_attention_name(model.config, DECODING)
    try:
        yield
    finally:
        del model.get_compiled_call
        compat.set_attention_name(model.config, attention)


def _attend(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any) -> Any:
    """transformers' SDPA, less its copy of the whole cache for each query head that shares a key head.

    With one new token, those heads can stand in the place of a sequence of queries.
    """
    batch, heads, length, _ = query.shape
    # cuDNN would compile for each new shape.
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        if length > 1 or options.get("position_bias") is not None:
            return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
        grouped = query.reshape(batch, key.shape[1], heads // key.shape[1], -1)
        out = F.scaled_dot_product_attention(grouped, key, value, attention_mask, scale=options.get("scaling"))
    return out.reshape(batch, 1, heads, -1), None


AttentionInterface.register(DECODING, _attend)
AttentionMaskInterface.register(DECODING, sdpa_mask)
