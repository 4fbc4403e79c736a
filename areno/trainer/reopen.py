"""What `eval`, `chat`, `export` and `areno.load` take as a run: the folder, its final/ or best/, or a checkpoint."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from areno.engine import Needs
from areno.engine.registry import unwrapped
from areno.engine.wrappers import towers_aside
from areno.errors import InputError
from areno.models.load import run_tokenizer, trainable_model
from areno.models.precision import default_device
from areno.models.saved import SavedModel
from areno.recipe import Recipe
from areno.recipe.stored import record_in
from areno.runs import checkpoint
from areno.runs.folder import RunFolder, run_of_checkpoint, user_path
from areno.runs.origin import check_origin
from areno.trainer.assemble import frozen_hash
from areno.trainer.checkpoints import restore_weights
from areno.trainer.distributed.devices import Devices
from areno.trainer.final import save_result
from areno.trainer.learner import Learner
from areno.trainer.memory import MemoryPlan
from areno.trainer.released import began_as_released, with_adapted_layers
from areno.trainer.scorer import Scorer

log = logging.getLogger(__name__)


@contextmanager
def result_of(run: str | Path, base: str | Path | None = None, *, tuned: bool = True) -> Iterator[RunFolder]:
    """A folder with the result, whose base model is the one that it was trained on. `base` says where that is now.

    A checkpoint is written out as a result for as long as the block lasts, so that it loads and exports as final/ does.
    Without `tuned`, only the model that the run started from is wanted.
    """
    path = user_path(run)
    holder = run_of_checkpoint(path)
    folder = RunFolder.open(holder or path, str(base) if base else None)
    check_origin(folder, tuned=tuned and not holder)
    if "origin" not in folder.record:
        _warn_of_other_base(folder)
    if not (holder and tuned):
        _tell_of_best(folder)
        yield folder
        return
    with TemporaryDirectory(prefix="areno-", ignore_cleanup_errors=True) as scratch:
        _write_out(path, folder, Path(scratch, "result"))
        yield RunFolder(Path(scratch, "result"), folder.base, holder)


@contextmanager
def saved_model(name: str, base: str | None = None) -> Iterator[SavedModel]:
    """`name` is a run in any of those forms, or a model or an adapter from elsewhere."""
    path = user_path(name)
    if record_in(path) or run_of_checkpoint(path):
        with result_of(path, base) as folder:
            yield SavedModel(folder.recipe, folder)
        return
    yield SavedModel.open(str(path) if path.exists() else name, base)


def _write_out(path: Path, folder: RunFolder, to: Path) -> None:
    if fault := checkpoint.fault(path):
        raise InputError(f"{path} is damaged: {fault}")
    recipe, record = folder.recipe, folder.record
    model = _starting_model(folder, with_adapted_layers(recipe, path) if began_as_released(record) else recipe, record)
    restore_weights(path, model)
    devices, scorer = Devices(), Scorer(model, getattr(torch, record["dtype"]), Needs())
    devices.device = model.device
    learner = Learner(scorer, run_tokenizer(folder), devices, MemoryPlan(packing=False))
    save_result(to, learner, recipe, record | {"status": "running", "steps_done": checkpoint.step_of(path)})


def _starting_model(folder: RunFolder, recipe: Recipe, record: dict[str, Any]) -> Any:
    """The model as training set it up."""
    tokenizer, dtype = run_tokenizer(folder), getattr(torch, record["dtype"])
    recipe = recipe.model_copy(deep=True)
    recipe.model.revision = record["model_revision"] or recipe.model.revision
    # Random weights come out the same only where they were first drawn, and quantized ones need the accelerator.
    device = torch.device(record["drawn_on"] or (default_device() if recipe.model.quantize != "none" else "cpu"))
    if device.type == "cuda" and not torch.cuda.is_available():
        raise InputError(f"{folder.path} started from random weights, which only a GPU can draw again")
    with torch.random.fork_rng(devices=range(torch.cuda.device_count())):
        return trainable_model(recipe, tokenizer, dtype, device, record.get("added_targets", []))


def _warn_of_other_base(folder: RunFolder) -> None:
    """The first release kept only a hash of the weights as loaded, which a library's new version may also change."""
    recipe, record = folder.recipe, folder.record
    if recipe.lora and recipe.model.init == "pretrained" and not record["model_revision"]:
        with suppress(InputError):  # what the result needs is asked for again when it is loaded
            model = _starting_model(folder, recipe, record)
            if not towers_aside(unwrapped(model)) and frozen_hash(model) != record["frozen_hash"]:
                log.warning(
                    "%s has other weights than %s was trained on. If it has changed, the results are wrong: "
                    "say with --base where the earlier model is",
                    *(recipe.model.name, folder.home),
                )


def _tell_of_best(folder: RunFolder) -> None:
    record, path = folder.record, folder.path / "best"
    if (best := record.get("best")) and best["step"] != record.get("steps_done") and path.is_dir():
        log.info("%s holds step %d, which had the best %s", path, best["step"], best["metric"])
