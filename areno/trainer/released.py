"""Resuming a run of areno 0.1.0, which loaded some wrappers as their language model alone and had other defaults."""

import re
from pathlib import Path
from typing import Any

from areno.engine.registry import unwrapped
from areno.engine.wrappers import published_name, towers_aside
from areno.recipe import Recipe
from areno.runs.checkpoint import read_tensors


def is_released(record: dict[str, Any]) -> bool:
    return "model_class" not in record


def began_as_released(record: dict[str, Any]) -> bool:
    """Also after this release has resumed the run, and written its record anew."""
    return is_released(record) or record.get("began_as_released", False)


def with_adapted_layers(recipe: Recipe, checkpoint: Path) -> Recipe:
    """The recipe with the layers that the checkpoint adapts in place of `targets: auto`, whose meaning has changed."""
    if not recipe.lora or recipe.lora.targets != "auto":
        return recipe
    found = (
        re.fullmatch(r"weight/base_model\.model\.\w+\.(.+)\.lora_A\..*", name) for name, _ in read_tensors(checkpoint)
    )
    pattern = rf".*\.({'|'.join(re.escape(match[1]) for match in found if match)})"
    return recipe.model_copy(update={"lora": recipe.lora.model_copy(update={"targets": [pattern]})})


def current_name(model: Any, saved: str) -> str | None:
    """What a checkpoint's tensor is called now. None for a tower's, which was stored although text never trained it."""
    root, (kind, slash, name) = unwrapped(model), saved.partition("/")
    if any(f".{path}." in f".{name}" for path in towers_aside(root)):
        return None
    return kind + slash + published_name(root, name) if slash else saved
