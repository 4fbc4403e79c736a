"""What `import areno` offers. Each function imports torch only when it is called."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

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

    from areno.evaluation.report import write_report
    from areno.trainer.run import run

    return run(checked, resume=resume, overwrite=overwrite, report=write_report)


def load(
    run: str | Path, *, dtype: torch.dtype | None = None, device: torch.device | str | None = None, tuned: bool = True
) -> Any:
    """The model that a run trained, ready to generate. Its tokenizer is in the run's final/.

    Args:
        run: A run folder, or its final/.
        dtype: The default is the recipe's.
        device: The default is the accelerator, if there is one.
        tuned: False gives the model that the run started from.
    """
    from areno.models.load import load_run

    return load_run(run, dtype=dtype, device=device, tuned=tuned)
