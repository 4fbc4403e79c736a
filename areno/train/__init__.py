"""Training: `run.py` sets a run up, and `loop.py` is the one loop that every method goes through."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from areno.recipe import Recipe


def train(recipe: str | Path | Mapping[str, Any] | Recipe, *, resume: bool = False, overwrite: bool = False) -> Path:
    """Trains as the recipe says, and returns the run folder.

    Args:
        recipe: A YAML file, a bundled recipe's name, a mapping with the same keys, or a `Recipe`.
        resume: Go on from the run's last checkpoint, or from the start if it has none.
        overwrite: Replace a run that is already in the folder.

    Raises:
        InputError: The recipe, the data or the run folder is wrong. Nothing was trained.
        RunStoppedError: The run ended early: on a signal, a full disk, or a loss that stays non-finite.
    """
    from areno.recipe import load_recipe

    checked = load_recipe(recipe)  # before the slow imports, so that a mistake shows at once

    from areno.train.run import run

    return run(checked, resume=resume, overwrite=overwrite)
