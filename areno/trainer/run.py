"""A run from beginning to end: claim the folder, prepare the data and the model, train, save."""

import logging
import platform
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors import SafetensorError

from areno.data import Prepared, load_tokenizer, prepare
from areno.errors import InputError, RunStoppedError
from areno.inference.questions import answer_samples
from areno.objectives.dpo import DPO
from areno.objectives.grpo import GRPO
from areno.objectives.objective import Objective
from areno.objectives.sft import SFT
from areno.recipe import Recipe
from areno.runs.folder import FORMAT, RunFolder, differences
from areno.runs.samples import save_samples
from areno.runs.versions import LIBRARIES, installed
from areno.trainer.assemble import assemble
from areno.trainer.checkpoints import Checkpoints, restore
from areno.trainer.distributed.devices import Devices
from areno.trainer.final import save_final
from areno.trainer.logging.journal import Journal
from areno.trainer.logging.trackers import check_installed
from areno.trainer.loop import fit
from areno.trainer.schedule import Schedule
from areno.trainer.stopping import stop_requests
from areno.version import __version__

log = logging.getLogger(__name__)

OBJECTIVES: dict[str, type[Objective]] = {"sft": SFT, "dpo": DPO, "grpo": GRPO}


Report = Callable[[Sequence[Path], Path], None]


def run(recipe: Recipe, *, resume: bool, overwrite: bool, report: Report) -> Path:
    """`report` writes the page for a run, however that ends."""
    check_installed(recipe.train.trackers)
    devices, folder = Devices(), RunFolder(recipe.output)
    with ExitStack() as held:
        devices.on_main(lambda: held.enter_context(folder.locked()))
        earlier = devices.on_main(lambda: folder.admit(recipe, resume=resume, overwrite=overwrite))
        tokenizer = load_tokenizer(recipe)
        data = prepare(recipe, tokenizer, quiet=not devices.is_main)
        if earlier:
            _check_same_data(folder, earlier, data)
        if earlier and devices.on_main(lambda: earlier["status"] == "finished" and folder.final.is_dir()):
            log.info("%s has already finished", folder.path)
        else:
            _Run(recipe, tokenizer, data, devices, earlier).execute(report)
    return folder.path


class _Run:
    """Making one loads the model and writes nothing, so an earlier run is replaced only by one that can start."""

    def __init__(
        self, recipe: Recipe, tokenizer: Any, data: Prepared, devices: Devices, earlier: dict[str, Any] | None
    ) -> None:
        self.recipe, self.data, self.devices, self.resumes = recipe, data, devices, bool(earlier)
        self.folder = RunFolder(recipe.output)
        self.objective = OBJECTIVES[recipe.method](recipe)
        self.schedule = Schedule(recipe.train, data.train)
        self.checkpoints = Checkpoints(self.folder, devices, recipe.train.keep)
        self.checkpoint = self.checkpoints.latest() if earlier else None
        try:
            self.learner, self.optimizer, facts = assemble(
                recipe, tokenizer, self.objective, self.schedule, devices, earlier
            )
        except torch.OutOfMemoryError as error:
            remedy = "model.quantize: nf4" if recipe.lora else "LoRA, or train.parallel: fsdp on several devices"
            raise InputError(f"the model does not fit in the free memory of {devices.name}. Try {remedy}") from error
        self.facts = {
            "id": earlier["id"] if earlier else uuid.uuid4().hex,
            "steps": self.schedule.steps,
            "versions": {"areno": __version__, "python": platform.python_version(), **installed(LIBRARIES)},
            **facts,
            "data_hash": data.hash,
            "data": data.summary,
            "recipe": recipe.model_dump(mode="json"),
        }

    def execute(self, report: Report) -> None:
        self.report = report
        with _explaining(self.folder):
            self.devices.on_main(self._open)
            try:
                done = self._train()
            except BaseException:
                with suppress(OSError):  # the first error is the one to tell
                    self._close("failed")
                raise
            if done < self.schedule.steps:
                self._close("stopped")
                raise RunStoppedError(f"stopped after step {done} of {self.schedule.steps}; add --resume to go on")
            try:
                self._add_samples("after")
            finally:
                self._close("finished")
        if all("skipped" in line for line in self.folder.metrics() if "lr" in line):
            log.warning("every step was skipped, so the result is the model that the run started with")
        log.info("the result is in %s, and the report in %s", self.folder.final, self.folder.path / "report.html")

    def _train(self) -> int:
        learner, objective, optimizer, schedule = self.learner, self.objective, self.optimizer, self.schedule
        objective.start(learner, self.data, self.checkpoints.once, schedule.visited().tolist())
        if self.checkpoint:
            done = restore(self.checkpoint, optimizer.state())
        else:
            done = 0
            self._add_samples("before")
        if self.resumes:
            log.info("resuming after step %d of %d", done, schedule.steps)
        with Journal(self.folder, learner, self.recipe.train.trackers, done, schedule.steps) as journal:
            done = fit(learner, objective, optimizer, schedule, self.data.eval, journal, self.checkpoints, done)
        if done == schedule.steps:
            with stop_requests():  # to stop now would only lose the result
                save_final(self.folder, learner, self.recipe, self._record("finished"))
        return done

    def _add_samples(self, moment: Literal["before", "after"]) -> None:
        def answer(model: Any) -> None:
            save_samples(
                self.folder.path, moment, answer_samples(model, self.learner.tokenizer, self.recipe, self.data)
            )

        is_split = self.recipe.train.parallel == "fsdp" and self.devices.count > 1  # and may not fit on one device
        if self.recipe.train.samples and not is_split:
            with self.learner.generating() as model:
                self.devices.on_main(partial(answer, model))

    def _open(self) -> None:
        if not self.resumes:
            self.folder.clear()
        self.folder.save_record(self._record("running"))
        self.folder.save_recipe(self.recipe)

    def _close(self, status: str) -> None:
        if self.devices.is_main:
            self.folder.save_record(self._record(status))
            self.report([self.folder.path], self.folder.path / "report.html")

    def _record(self, status: str) -> dict[str, Any]:
        """run.json"""
        usage = {"peak_memory": torch.cuda.max_memory_allocated()} if self.devices.device.type == "cuda" else {}
        return {"format": FORMAT, "status": status, "plan": asdict(self.learner.plan), **usage, **self.facts}


@contextmanager
def _explaining(folder: RunFolder) -> Iterator[None]:
    """Adds to the reason for stopping what is saved."""
    try:
        yield
    except (RunStoppedError, OSError, SafetensorError) as error:
        reason = str(error)
        if not isinstance(error, RunStoppedError):
            reason = f"cannot write to {folder.path}: {error}. Make room, and add --resume to go on"
        saved = f"{folder.checkpoints[-1]} is intact" if folder.checkpoints else "There is no checkpoint"
        raise RunStoppedError(f"{reason}. {saved}") from error


def _check_same_data(folder: RunFolder, earlier: dict[str, Any], data: Prepared) -> None:
    if earlier["data_hash"] != data.hash:
        changes = [f"{key} was {old} and is now {new}" for key, old, new in differences(earlier["data"], data.summary)]
        detail = "; ".join(changes[:3]) or "as many rows and tokens as before, but others"
        raise InputError(
            f"cannot resume {folder.path}: the data or the tokenizer has changed ({detail}). "
            "Put the earlier files back, or set another `output`"
        )
