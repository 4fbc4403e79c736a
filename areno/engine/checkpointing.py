"""Activation checkpointing, which recomputes a layer in the backward pass instead of keeping its activations."""

from typing import Any, Literal

from areno import compat
from areno.engine.registry import unwrapped


def set_checkpointing(model: Any, mode: bool | Literal["offload"]) -> None:
    """Keeps only each decoder layer's input for the backward pass: on the device, or with "offload" on the host."""
    root = unwrapped(model)
    enable, disable = compat.checkpointing_switches(root)
    disable()
    if mode:
        enable({"use_reentrant": False}, offload=mode == "offload" and root.device.type != "cpu")
        root.disable_input_require_grads()  # only reentrant checkpoints need that, and it costs the first layer's dx
