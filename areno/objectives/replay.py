"""Replays `generate`'s one-token forward pass as a CUDA graph.

A decoding step is a thousand tiny kernels, and launching them takes far longer than running them. With a static cache
transformers would hand the step to `torch.compile`, which takes a minute or more for each new shape. Recording a graph
takes as long as one step, so each call of `generate` can record its own.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule
from torch.utils._pytree import tree_leaves
from transformers.cache_utils import Cache, StaticCache, StaticLayer, StaticSlidingWindowLayer


def can_replay(model: Any) -> bool:
    """Whether a transformers model is on a GPU, and keeps no state between steps but keys and values."""
    if model.device.type != "cuda" or not model._can_compile_fullgraph or model._is_stateful:
        return False
    if any(isinstance(module, FSDPModule) for module in model.modules()):
        return False
    return all(type(layer) in (StaticLayer, StaticSlidingWindowLayer) for layer in StaticCache(model.config, 1).layers)


def static_cache(model: Any, length: int) -> Cache:
    """Room for `length` tokens in every layer.

    A sliding layer's own cache counts its tokens in Python, which a graph would not repeat. Its mask keeps the window.
    """
    return Cache(layers=[StaticLayer(length) for _ in StaticCache(model.config, 1).layers])


@contextmanager
def replaying(model: Any) -> Iterator[None]:
    """Inside, `model.generate` with a `static_cache` replays its steps."""
    model.get_compiled_call = lambda config: _Step(model)
    try:
        yield
    finally:
        del model.get_compiled_call


class _Step:
    """Runs the first call, records the second, and replays it from then on."""

    def __init__(self, forward: Callable[..., Any]) -> None:
        self.forward = forward
        self.recordable: bool | None = None
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, **inputs: Any) -> Any:
        if self.recordable is None:
            return self._try_out(inputs)
        if not self.recordable:
            return self.forward(**inputs)
        tensors = [leaf for leaf in tree_leaves(inputs) if isinstance(leaf, torch.Tensor)]
        if self.graph is None:
            self.graph, self.inputs = torch.cuda.CUDAGraph(), tensors
            with torch.cuda.graph(self.graph, capture_error_mode="thread_local"):
                self.output = self.forward(**inputs)
        else:
            for recorded, tensor in zip(self.inputs, tensors, strict=True):
                recorded.copy_(tensor)
        self.graph.replay()
        return self.output

    def _try_out(self, inputs: dict[str, Any]) -> Any:
        """Warms the kernels up, and learns whether the host waits for a value, as dynamic rotary scaling does."""
        mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                output = self.forward(**inputs)
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        self.recordable = not any("called a synchronizing" in str(warning.message) for warning in caught)
        return output
