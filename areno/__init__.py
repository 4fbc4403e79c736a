"""Local post-training for language models, on fused Triton kernels.

Names resolve on first use, so that importing areno, and with it `areno --help`, does not wait for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from areno.api import load, sample, train
from areno.errors import InputError, RunStoppedError
from areno.version import __version__ as __version__

if TYPE_CHECKING:
    from areno import ops
    from areno.engine import Needs, Patch, Plugin, patch
    from areno.models.conformance import check_plugin
    from areno.objectives.objective import Objective
    from areno.recipe import Recipe

__all__ = [
    "InputError",
    "Needs",
    "Objective",
    "Patch",
    "Plugin",
    "Recipe",
    "RunStoppedError",
    "check_plugin",
    "load",
    "ops",
    "patch",
    "sample",
    "train",
]

_HOMES = {
    "Needs": "areno.engine",
    "Objective": "areno.objectives.objective",
    "Patch": "areno.engine",
    "Plugin": "areno.engine",
    "Recipe": "areno.recipe",
    "check_plugin": "areno.models.conformance",
    "patch": "areno.engine",
}


def __getattr__(name: str) -> Any:
    if name == "ops":
        return import_module("areno.ops")
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'areno' has no attribute {name!r}")
