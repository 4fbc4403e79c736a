"""Finds a model's plugin, and swaps its layers' forwards for fused ones: plan, probe, apply, undo."""

from areno.engine.adapters import add_lora, check_adapters, load_adapter
from areno.engine.memory import keep_four_bit_trainable, quantize_fp8, set_checkpointing
from areno.engine.packing import packing_leak
from areno.engine.patching import Patch, patch
from areno.engine.plugin import Plugin
from areno.engine.registry import auto_class
from areno.engine.scoring import Scores, score

__all__ = [
    "Patch",
    "Plugin",
    "Scores",
    "add_lora",
    "auto_class",
    "check_adapters",
    "keep_four_bit_trainable",
    "load_adapter",
    "packing_leak",
    "patch",
    "quantize_fp8",
    "score",
    "set_checkpointing",
]
