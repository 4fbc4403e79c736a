"""Finds a model's plugin, and swaps its layers' forwards for fused ones: plan, probe, apply, undo."""

from areno.engine.checkpointing import set_checkpointing
from areno.engine.packing import packing_leak
from areno.engine.patching import Patch, patch
from areno.engine.plugin import Plugin
from areno.engine.registry import auto_class
from areno.engine.scoring import Needs, Scores, score

__all__ = [
    "Needs",
    "Patch",
    "Plugin",
    "Scores",
    "auto_class",
    "packing_leak",
    "patch",
    "score",
    "set_checkpointing",
]
