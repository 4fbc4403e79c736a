"""What an adapter asks of the model under it, beyond the name that PEFT records."""

import json
import logging
from pathlib import Path
from typing import Any

from peft import PeftConfig

from areno.errors import InputError
from areno.recipe import Recipe
from areno.recipe.schema import Model
from areno.recipe.stored import record_in

log = logging.getLogger(__name__)

FILE = "base_model.json"
"""Not config.json, with which transformers would take the folder for a whole model."""
_KEYS = ("config", "quantize")


def write_changes(settings: Model, folder: Path) -> None:
    """Keeps the keys under `model` that made the base compute something else than it does as published."""
    if changes := settings.model_dump(mode="json", include=set(_KEYS), exclude_defaults=True):
        (folder / FILE).write_text(json.dumps(changes, indent=2) + "\n", encoding="utf-8")
    if settings.config:
        log.warning("an adapter cannot carry model.config to other tools: set it there, or export with --format merged")


def changes_in(folder: Path) -> dict[str, Any]:
    """Those keys, from an exported adapter or a run's result."""
    try:
        if (folder / FILE).is_file():
            stored = json.loads((folder / FILE).read_bytes())
        else:
            stored = record["recipe"]["model"] if (record := record_in(folder)) else {}
        return {key: stored[key] for key in _KEYS if key in stored}
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"{folder / FILE}: cannot be read: {error}") from None


def check_base(recipe: Recipe, folder: Path | None) -> None:
    """Whether the recipe's base suits its adapter, which is the one in `folder` if there is any."""
    settings, needs_plain = recipe.model, "lora.dora" if recipe.lora and recipe.lora.dora else None
    if folder:
        config = PeftConfig.from_pretrained(str(folder))
        if config.is_prompt_learning:
            raise InputError(f"model.adapter: {settings.adapter} holds a learnt prompt, which areno cannot train")
        is_lora = config.peft_type == "LORA" and not config.use_dora  # type: ignore[attr-defined]
        needs_plain = None if is_lora else f"{settings.adapter}, which is not plain LoRA,"
        if lost := {key: x for key, x in changes_in(folder).get("config", {}).items() if key not in settings.config}:
            log.warning(
                f"{settings.adapter} was trained on a model with other values, which this recipe does not set. "
                f"To go on from the same model, put {json.dumps(lost)} in model.config"
            )
    if needs_plain and settings.quantize == "fp8":
        raise InputError(
            f"model.quantize: {needs_plain} cannot go with fp8, because PEFT would read the weights without their "
            "scales. Use nf4, or no quantize"
        )
