"""A run from beginning to end: claim the folder, prepare the data and the model, train, save."""

import logging
import platform
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors import SafetensorError

from areno.data import Encoder, Prepared, as_trained, load_tokenizer, only_corrected, prepare
from areno.errors import InputError, RunStoppedError
from areno.objectives.objective import Objective, objective_for
from areno.recipe import Recipe
from areno.recipe.stored import absolute
from areno.runs import claim
from areno.runs.folder import RunFolder, differences
from areno.runs.held_out import by_source, save_held_out
from areno.runs.samples import save_samples
from areno.runs.versions import LIBRARIES, installed
from areno.trainer.assemble import assemble
from areno.trainer.checkpoints import Checkpoints, restore
from areno.trainer.distributed.devices import Devices
from areno.trainer.final import prove_saving, save_result
from areno.trainer.held_out import evaluate
from areno.trainer.logging.best import Best, Patience
from areno.trainer.logging.journal import Journal
from areno.trainer.logging.listener import Callback, Listener, Metrics
from areno.trainer.logging.metrics_file import MetricsFile, history
from areno.trainer.logging.progress import progress
from areno.trainer.logging.run_record import RunRecord
from areno.trainer.logging.trackers import Tracker, check_installed
from areno.trainer.loop import fit
from areno.trainer.quiz import Quiz
from areno.trainer.released import began_as_released, with_adapted_layers
from areno.trainer.schedule import Schedule
from areno.trainer.stopping import stop_requests
from areno.version import __version__

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Hooks:
    """What the caller adds to a run. Both are called in the first process only."""

    callbacks: Sequence[Callable[[Metrics], object]]
    """Each takes every record."""
    on_close: Callable[[Path], None]
    """Takes the run folder when the run has ended, in whatever way, and is still locked."""


def run(recipe: Recipe, hooks: Hooks, *, resume: bool, overwrite: bool) -> Path:
    began = time.monotonic()
    check_installed(recipe.train.trackers)
    devices, folder, objective = Devices(), RunFolder(recipe.output), objective_for(recipe)
    with ExitStack() as held:
        devices.on_main(lambda: held.enter_context(claim.locked(folder)))
        earlier = devices.on_main(lambda: claim.admit(folder, recipe, resume=resume, overwrite=overwrite))
        recipe = folder.as_begun(recipe) if earlier else recipe
        tokenizer = load_tokenizer(recipe)
        data = prepare(recipe, tokenizer, quiet=not devices.is_main, earlier=earlier and earlier["data"])
        objective.check(data)
        if earlier:
            _check_same_data(folder, earlier, data)
        if earlier and devices.on_main(lambda: claim.has_finished(folder)):
            log.info("%s has already finished", folder.path)
        else:
            tokenizer = as_trained(tokenizer, recipe, data.summary).tokenizer
            _Run(recipe, objective, tokenizer, data, devices, earlier, hooks, began).execute()
    return folder.path


class _Run:
    """Making one loads the model and writes nothing. If it fails before its first step, the folder stays as it was."""

    def __init__(
        self,
        recipe: Recipe,
        objective: Objective,
        tokenizer: Any,
        data: Prepared,
        devices: Devices,
        earlier: dict[str, Any] | None,
        hooks: Hooks,
        began: float,
    ) -> None:
        self.recipe, self.objective, self.data, self.devices, self.hooks = recipe, objective, data, devices, hooks
        self.folder, self.resumes = RunFolder(recipe.output), bool(earlier)
        self.schedule = Schedule(recipe.train, data.train)
        self.checkpoints = Checkpoints(self.folder, devices, recipe.train.keep)
        self.checkpoint = self.checkpoints.latest() if earlier else None
        is_old = bool(self.checkpoint and earlier and began_as_released(earlier))
        built = with_adapted_layers(recipe, self.checkpoint) if self.checkpoint and is_old else recipe
        try:
            self.learner, self.optimizer, facts = assemble(
                built, tokenizer, self.objective, self.schedule, devices, earlier, data.has_images
            )
        except torch.OutOfMemoryError as error:
            remedy = "model.quantize: nf4" if recipe.lora else "LoRA, or train.parallel: fsdp on several devices"
            raise InputError(f"the model does not fit in the free memory of {devices.name}. Try {remedy}") from error
        self.held_out = by_source(data.eval, recipe) if data.eval else {}
        facts = {
            "id": earlier["id"] if earlier else uuid.uuid4().hex,
            "path": str(absolute(recipe.output)),
            "steps": self.schedule.steps,
            "versions": {"areno": __version__, "python": platform.python_version(), **installed(LIBRARIES)},
            **facts,
            **({"began_as_released": True} if is_old else {}),
            "data_hash": data.hash,
            "data": data.summary,
            "recipe": recipe.model_dump(mode="json"),
        }
        devices.on_main(lambda: prove_saving(self.learner, recipe, facts))
        self.record = RunRecord(self.folder, self.learner, facts, earlier or {}, began)

    def execute(self) -> None:
        with _explaining(self.folder):
            try:
                self.devices.on_main(self._open)
                done, finished = self._train()
            except BaseException:
                with suppress(OSError):  # the first error is the one to tell
                    self._give_up()
                raise
            if not finished:
                self._close("stopped")
                raise RunStoppedError(f"stopped after step {done} of {self.schedule.steps}; add --resume to go on")
            try:
                self._add_samples("after")
            finally:
                self._close("finished")
        if all("skipped" in line for line in self.folder.metrics() if "lr" in line):
            log.warning("every step was skipped, so the result is the model that the run started with")
        log.info("the result is in %s, and the report in %s", self.folder.final, self.folder.path / "report.html")
        if best := self.record.facts.get("best"):
            level = logging.INFO if best["step"] else logging.WARNING
            when = f"at step {best['step']}" if best["step"] else "before training"
            log.log(
                level, "the best %s, %.4g, came %s: %s", best["metric"], best["value"], when, self.folder.path / "best"
            )

    def _train(self) -> tuple[int, bool]:
        """Gives the number of steps done, and whether the run has finished."""
        learner, objective, optimizer, schedule = self.learner, self.objective, self.optimizer, self.schedule
        objective.start(learner, self.data, self.checkpoints.once, schedule.visited().tolist())
        if self.checkpoint:
            done = restore(self.checkpoint, optimizer, learner.model)
        else:
            done = 0
            self._add_samples("before")
        if self.resumes:
            log.info("resuming after step %d of %d", done, schedule.steps)
        with ExitStack() as stack:
            journal = Journal(learner, [stack.enter_context(closing(listener)) for listener in self._listeners(done)])
            done = fit(learner, objective, optimizer, schedule, self._evaluation(), journal, self.checkpoints, done)
            journal.finish(done)
        if finished := done == schedule.steps or journal.enough:
            self.record.facts["steps_done"] = done
            with stop_requests():  # to stop now would only lose the result
                save_result(self.folder.path / "final", learner, self.recipe, self.record.now("finished"))
        self.record.confirm()  # a callback may have ended the run before its first step
        return done, finished

    def _evaluation(self) -> Callable[[], dict[str, float]] | None:
        if not self.held_out:
            return None
        recipe, quiz = self.recipe, None
        if recipe.train.eval_answers:
            encoder = Encoder(self.learner.tokenizer, recipe.data.template_options)
            quiz = Quiz(self.held_out, recipe.train.eval_answers, encoder, recipe)
        return partial(evaluate, self.learner, self.objective, self.held_out, quiz)

    def _listeners(self, done: int) -> Iterator[Listener]:
        kept = self.devices.on_main(partial(history, self.folder, done))
        yield progress(done, self.schedule.steps, may_draw=self.devices.is_main)
        if self.devices.is_main:
            yield MetricsFile(self.folder, kept)
        yield self.record
        if self.held_out and self.recipe.train.best:
            yield Best(self.recipe, self.devices, self.record.facts, self._save_best)
        if self.recipe.train.patience:
            yield Patience(self.recipe, kept)
        if self.devices.is_main:
            yield from (Tracker(name, self.folder, done) for name in dict.fromkeys(self.recipe.train.trackers))
            yield from map(Callback, self.hooks.callbacks)

    def _save_best(self, path: Path, step: int) -> None:
        save_result(path, self.learner, self.recipe, self.record.now("running") | {"steps_done": step})

    def _add_samples(self, moment: Literal["before", "after"]) -> None:
        is_split = self.recipe.train.parallel == "fsdp" and self.devices.count > 1  # and may not fit on one device
        if self.recipe.train.samples:
            with self.learner.generating(in_step=is_split) as model:
                answer = partial(self.objective.samples, model, self.learner.tokenizer, self.data, in_step=is_split)
                answers = self.devices.each(answer)[0] if is_split else self.devices.on_main(answer)
            self.devices.on_main(partial(save_samples, self.folder.path, moment, answers))

    def _open(self) -> None:
        claim.start(self.folder, self.recipe, self.record.now("running"), resumes=self.resumes)
        if self.held_out:
            save_held_out(self.folder.path, self.held_out)

    def _close(self, status: str) -> None:
        self.record.save(status)
        if self.devices.is_main:
            self.hooks.on_close(self.folder.path)

    def _give_up(self) -> None:
        if self.record.has_started:
            self._close("failed")
        elif self.devices.is_main:
            claim.take_back(self.folder, self.record.facts["id"])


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
    if earlier["data_hash"] == data.hash or only_corrected(earlier["data"], data.summary):
        return
    found = differences(earlier["data"], data.summary)
    changes = [f"{key} was {old} and is now {new}" for key, old, new in found if not key.startswith("template")]
    detail = "; ".join(changes[:3]) or "as many rows and tokens as before, but others"
    remedy = "Put the earlier files back, or set another `output`"
    if "template" not in earlier["data"]:
        remedy += ". If they are unchanged, finish the run with areno 0.1.0, which tokenized some chats otherwise"
    what = "an image, the data" if data.has_images else "the data"
    raise InputError(f"cannot resume {folder.path}: {what} or the tokenizer has changed ({detail}). {remedy}")
