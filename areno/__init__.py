"""Local post-training for language models, on fused Triton kernels.

Names resolve on first use, so that importing areno, and with it `areno --help`, does not wait for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from areno.errors import InputError
from areno.train import train  # at once, or the subpackage of the same name would take the function's place

if TYPE_CHECKING:
    from areno import ops
    from areno.engine import Patch, Plugin, patch
    from areno.engine.conformance import check_plugin
    from areno.recipe import Recipe
    from areno.train.load import load

__version__ = "0.1.0"
__all__ = ["InputError", "Patch", "Plugin", "Recipe", "check_plugin", "load", "ops", "patch", "train"]

_HOMES = {
    "Patch": "areno.engine",
    "Plugin": "areno.engine",
    "Recipe": "areno.recipe",
    "check_plugin": "areno.engine.conformance",
    "load": "areno.train.load",
    "patch": "areno.engine",
}


def __getattr__(name: str) -> Any:
    if name == "ops":
        return import_module("areno.ops")
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'areno' has no attribute {name!r}")
