"""Activation checkpointing, which recomputes a layer in the backward pass instead of keeping its activations."""

import weakref
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, Literal

import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from areno import compat
from areno.engine.registry import unwrapped
from areno.ops.stash import Parked, Stash


def set_checkpointing(
    model: Any, mode: bool | Literal["offload"], *, kept_layers: int = 0, keeps_attention: bool = False
) -> None:
    """Keeps only each decoder layer's input for the backward pass: on the device, or with "offload" on the host.

    The last `kept_layers` keep all their activations, which are gone again before any other layer is recomputed.
    With `keeps_attention`, the output of attention over a long row waits on the host, and is not computed again.
    """
    root = unwrapped(model)
    enable, disable = compat.checkpointing_switches(root)
    disable()
    if mode:
        enable({"use_reentrant": False})
        root.disable_input_require_grads()  # only reentrant checkpoints need that, and it costs the first layer's dx
        layers, run = compat.checkpointed_layers(root), _Checkpoints(mode == "offload", keeps_attention)
        for from_end, layer in enumerate(reversed(layers)):
            compat.checkpoint_with(layer, run if from_end >= kept_layers else None)


class _Checkpoints:
    """Runs one model's layers, and links each call to the one before it."""

    def __init__(self, offloads: bool, keeps_attention: bool) -> None:
        self._offloads, self._keeps_attention = offloads, keeps_attention
        self._latest: Callable[[], Stash | None] = lambda: None

    def __call__(self, layer: Callable[..., Any], *args: Any) -> Any:
        if not torch.is_grad_enabled():
            return layer(*args)
        stash = Stash(self._latest(), self._offloads, self._keeps_attention)
        self._latest = weakref.ref(stash)  # the autograd graph owns it
        with saved_tensors_hooks(stash.park, Parked.take) if self._offloads else nullcontext():
            return checkpoint(partial(stash.run, layer), *args, use_reentrant=False)
