"""A run from beginning to end: claim the folder, prepare the data and the model, train, save."""

import logging
import platform
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors import SafetensorError

from areno import __version__
from areno.data import Prepared, load_tokenizer, prepare
from areno.errors import InputError
from areno.objectives.dpo import DPO
from areno.objectives.grpo import GRPO
from areno.objectives.sft import SFT
from areno.recipe import Recipe
from areno.train.assemble import assemble
from areno.train.checkpoint import Checkpoints, restore
from areno.train.devices import Devices
from areno.train.final import save_final
from areno.train.folder import FORMAT, RunFolder, differences
from areno.train.journal import Journal
from areno.train.loop import fit
from areno.train.report import write_report
from areno.train.samples import answer_samples, save_samples
from areno.train.schedule import Schedule
from areno.train.stopping import RunStoppedError
from areno.train.trackers import check_installed

log = logging.getLogger(__name__)

OBJECTIVES = {"sft": SFT, "dpo": DPO, "grpo": GRPO}
LIBRARIES = ("torch", "triton", "transformers", "peft", "accelerate")


def run(recipe: Recipe, *, resume: bool, overwrite: bool) -> Path:
    check_installed(recipe.train.trackers)
    devices, folder = Devices(), RunFolder(recipe.output)
    with ExitStack() as held:
        devices.on_main(lambda: held.enter_context(folder.locked()))
        earlier = devices.on_main(lambda: folder.admit(recipe, resume=resume, overwrite=overwrite))
        tokenizer = load_tokenizer(recipe)
        data = prepare(recipe, tokenizer)
        if earlier:
            _check_same_data(folder, earlier, data)
        if earlier and devices.on_main(lambda: earlier["status"] == "finished" and folder.final.is_dir()):
            log.info("%s has already finished", folder.path)
        else:
            _train(recipe, tokenizer, data, devices, folder, earlier)
    return folder.path


def _train(
    recipe: Recipe, tokenizer: Any, data: Prepared, devices: Devices, folder: RunFolder, earlier: dict[str, Any] | None
) -> None:
    objective = OBJECTIVES[recipe.method](recipe)
    schedule = Schedule(recipe.train, data.train)
    checkpoints = Checkpoints(folder, devices, recipe.train.keep)
    checkpoint = checkpoints.latest() if earlier else None
    policy, optimizer, facts = assemble(recipe, tokenizer, objective, schedule, devices, earlier)
    record = {
        "format": FORMAT,
        "id": earlier["id"] if earlier else uuid.uuid4().hex,
        "steps": schedule.steps,
        "versions": _versions(),
        **facts,
        "data_hash": data.hash,
        "data": data.summary,
        "recipe": recipe.model_dump(mode="json"),
    }

    def begin() -> None:
        if not earlier:
            folder.clear()  # only now, when the new run is known to start
        folder.save_record(record | {"status": "running"})
        folder.save_recipe(recipe)

    def end(status: str) -> dict[str, Any]:
        on_gpu = devices.device.type == "cuda"
        usage = {"peak_memory": torch.cuda.max_memory_allocated()} if on_gpu else {}
        return record | usage | {"status": status, "plan": asdict(policy.plan)}

    def add_samples(moment: Literal["before", "after"]) -> None:
        if recipe.train.samples and not (recipe.train.parallel == "fsdp" and devices.count > 1):  # it may not fit whole
            with policy.generating() as model:
                devices.on_main(
                    lambda: save_samples(folder.path, moment, answer_samples(model, tokenizer, recipe, data))
                )

    with _explaining(folder):
        devices.on_main(begin)
        status = "failed"
        try:
            objective.start(policy, data, checkpoints.once, schedule.visited().tolist())
            if not checkpoint:
                add_samples("before")
            done = restore(checkpoint, optimizer.state()) if checkpoint else 0
            if earlier:
                log.info("resuming after step %d of %d", done, schedule.steps)
            with Journal(folder, policy, recipe.train.trackers, done, schedule.steps) as journal:
                done = fit(policy, objective, optimizer, schedule, data.eval, journal, checkpoints, done)
            if done < schedule.steps:
                status = "stopped"
                raise RunStoppedError(f"stopped after step {done} of {schedule.steps}")
            save_final(folder, policy, recipe, end("finished"))
            status = "finished"
            add_samples("after")
        finally:
            if devices.is_main:
                with suppress(*() if status == "finished" else (OSError,)):  # the first error is the one to tell
                    folder.save_record(end(status))
                    write_report([folder.path], folder.path / "report.html")
    log.info("the result is in %s, and the report in %s", folder.final, folder.path / "report.html")


@contextmanager
def _explaining(folder: RunFolder) -> Iterator[None]:
    """Adds to the reason for stopping what is saved, and how to go on."""
    try:
        yield
    except (RunStoppedError, OSError, SafetensorError) as error:
        reason = str(error) if isinstance(error, RunStoppedError) else f"cannot write to {folder.path}: {error}"
        saved = f"{folder.checkpoints[-1]} is intact" if folder.checkpoints else "There is no checkpoint yet"
        raise RunStoppedError(f"{reason}. {saved}; add --resume to go on") from error


def _check_same_data(folder: RunFolder, earlier: dict[str, Any], data: Prepared) -> None:
    if earlier["data_hash"] != data.hash:
        changes = [f"{key} was {old} and is now {new}" for key, old, new in differences(earlier["data"], data.summary)]
        detail = "; ".join(changes[:3]) or "as many rows and tokens as before, but others"
        raise InputError(
            f"cannot resume {folder.path}: the data or the tokenizer has changed ({detail}). "
            "Put the earlier files back, or set another `output`"
        )


def _versions() -> dict[str, str]:
    found = {"areno": __version__, "python": platform.python_version()}
    for library in LIBRARIES:
        with suppress(PackageNotFoundError):
            found[library] = version(library)
    return found
