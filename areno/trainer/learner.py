"""The model in training, on its devices: rows in, scores out, a micro-batch at a time."""

import gc
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import torch
from peft import PeftModel
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from areno.data import Row, balance, micro_batches
from areno.data.batch import Batch
from areno.data.prefixes import Forest
from areno.engine import Scores
from areno.errors import RunStoppedError
from areno.models.precision import autocast
from areno.models.vision.graphs import TowerGraphs
from areno.models.vision.tower import images_of
from areno.trainer.distributed import parallel
from areno.trainer.distributed.devices import Devices
from areno.trainer.graphs import Graphs, NotCapturableError
from areno.trainer.memory import MemoryPlan
from areno.trainer.scorer import Scorer

log = logging.getLogger(__name__)

T = TypeVar("T")
R = TypeVar("R")


class Pass(NamedTuple):
    """One micro-batch, after its forward pass."""

    rows: list[Row]
    batch: Batch
    scores: Scores
    counts: bool
    """False for a stand-in, which a device with nothing to do runs to keep in step with the others."""


class Learner:
    """Objectives see a part of it, which `areno.objectives.objective.Policy` describes."""

    def __init__(self, scorer: Scorer, tokenizer: Any, devices: Devices, plan: MemoryPlan) -> None:
        self.scorer, self.model, self.tokenizer = scorer, scorer.model, tokenizer
        self.devices, self.plan = devices, plan
        self.trained: nn.Module = scorer
        """What a training pass calls: the scorer, or DDP around it."""
        self.graphs: Graphs | None = None
        self.remainders: dict[Tensor, Tensor] = {}
        """By weight, the low bits that the optimiser keeps beside a bfloat16 one. A result includes them."""
        self.saved_tokens = 0
        """Those that shared prefixes spared the latest update, on all devices."""

    @property
    def releases_gradients(self) -> bool:
        """Whether they are freed between steps. An adapter's are too small to matter, and others hold on to them."""
        is_held = self.graphs or self.devices.joined or isinstance(self.scorer, FSDPModule)
        return not (is_held or isinstance(self.model, PeftModel))

    def capture(self, filler: Row, longest: int) -> None:
        """Records the plan's CUDA graphs on a made-up row, or gives them up on all devices if one cannot."""

        def record() -> str | None:
            shapes, device, sharing = self.plan.cuda_graphs, self.devices.device, self.plan.sharing
            try:
                self.graphs = Graphs(self.scorer, shapes, filler, longest, device, sharing) if shapes else None
            except NotCapturableError as error:
                return str(error)
            return None

        reasons = self.devices.each(lambda: self.within_memory(record, [filler]))
        if reason := next(filter(None, reasons), None):
            log.info("going on without CUDA graphs, because %s", reason)
            self.plan, self.graphs = replace(self.plan, cuda_graphs=()), None
            gc.collect()
            torch.cuda.empty_cache()
        if self.scorer.tower and self.graphs:
            self.scorer.tower.graphs = TowerGraphs()
        self.scorer.train()

    def passes(self, rows: Sequence[Row]) -> Iterator[Pass]:
        """Runs this device's share of the rows. In training, call backward on each pass before taking the next."""
        training = self.scorer.training
        shares = [self._split(share) for share in balance(rows, self.devices.count, self.plan.sharing)]
        own = shares[self.devices.rank]
        if training:
            self.saved_tokens = sum(self._saved(group) for share in shares for group in share)
        # FSDP communicates in every pass, and DDP in the last one.
        needed = max(map(len, shares)) if isinstance(self.scorer, FSDPModule) else max(len(own), 1)
        stand_ins = [[min(rows, key=lambda row: row.token_count)]] * (needed - len(own))
        if self.scorer.tower:
            self.scorer.tower.expect(images_of(row for group in own for row in group))
        for number, group in enumerate(own + stand_ins):
            with parallel.holding_gradients(self.trained, training and number < needed - 1):
                yield Pass(group, *self._forward(group), counts=number < len(own))
        if training and self.graphs and self.devices.joined:
            parallel.average_gradients(self.scorer, self.devices)

    def look_ahead(self, rows: Callable[[], Sequence[Row]]) -> None:
        """Has the images of the next step's rows decoded during this one."""
        if self.scorer.tower:
            self.scorer.tower.later = images_of(balance(rows(), self.devices.count)[self.devices.rank])

    def logprobs(self, rows: Sequence[Row]) -> list[list[Tensor]]:
        if not rows:
            return []
        places: dict[int, int] = {id(row): place for place, row in enumerate(rows)}

        def own_share() -> dict[int, list[Tensor]]:
            found: dict[int, list[Tensor]] = {}
            with self.evaluating():
                scored = [(done.rows, done.scores.logprobs) for done in self.passes(rows) if done.counts]
            for group, logprobs in scored:
                sizes = [count for row in group for count in row.side_target_counts]
                parts = iter(logprobs[: sum(sizes)].cpu().split(sizes))
                found |= {places[id(row)]: [next(parts).clone() for _ in row.sides] for row in group}
            return found

        own = self.within_memory(own_share, rows)
        found = {place: value for share in self.devices.each(lambda: own) for place, value in share.items()}
        return [found[places[id(row)]] for row in rows]

    def spread(self, work: Callable[[Sequence[T]], list[R]], items: Sequence[T]) -> list[R]:
        count = self.devices.count
        own = items[self.devices.rank :: count]
        if not own and isinstance(self.scorer, FSDPModule):
            own = items[:1]  # FSDP prefetches by the order of earlier forward passes, which must agree on all devices
        shares = self.devices.each(lambda: work(own) if own else [])
        return [shares[place % count][place // count] for place in range(len(items))]

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        was_training = self.scorer.training
        self.scorer.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            self.scorer.train(was_training)

    @contextmanager
    def generating(self, *, in_step: bool = False) -> Iterator[Any]:
        """`in_step` promises that all devices run the same passes, so that sharded layers can stay so."""
        with (
            self.evaluating(),
            parallel.unsharded(self.scorer, layers=not in_step),
            autocast(self.devices.device, self.scorer.dtype),
        ):
            yield self.model

    def within_memory(self, work: Callable[[], T], rows: Sequence[Row]) -> T:
        """`work()`, which passes `rows` through the model, tried again on a leaner plan while memory runs out."""
        while True:
            try:
                return work()
            except RuntimeError as error:
                if not _is_out_of_memory(error):
                    raise
                if self.devices.joined or isinstance(self.scorer, FSDPModule):  # an exchange cannot be taken back
                    log.error("out of memory; lower train.micro_batch_tokens or set train.checkpointing, and resume")
                    raise
                self._economise(max(rows, key=lambda row: row.token_count), error)
            gc.collect()  # only here, past the `except`, has the traceback let go of the activations
            torch.cuda.empty_cache()

    def _economise(self, longest: Row, error: Exception) -> None:
        plan = self.plan
        if plan.cuda_graphs:
            self.plan, self.graphs, change = replace(plan, cuda_graphs=()), None, "without CUDA graphs"
            if self.scorer.tower:
                self.scorer.tower.graphs = None
        elif plan.kept_layers:
            self.plan = replace(plan, kept_layers=plan.kept_layers // 2)
            change = f"with {plan.kept_layers - self.plan.kept_layers} more layers recomputed"
        elif plan.micro_batch_tokens > longest.token_count:
            tokens = max(plan.micro_batch_tokens // 2, longest.token_count)
            self.plan, change = replace(plan, micro_batch_tokens=tokens), f"with micro-batches of {tokens} tokens"
        elif plan.checkpointing != "offload":
            self.plan = replace(plan, checkpointing="offload" if plan.checkpointing else True)
            change = f"with checkpointing: {str(self.plan.checkpointing).lower()}"
        else:
            raise RunStoppedError(
                f"out of memory on {longest.where} alone, a row of {longest.token_count} tokens. "
                "A lower data.max_length, or model.quantize: nf4, would need less"
            ) from error
        self.plan.apply(self.model)
        log.warning("out of memory; trying again %s", change)

    def _split(self, rows: Sequence[Row]) -> list[list[Row]]:
        return micro_batches(rows, self.plan.micro_batch_tokens, packing=self.plan.packing, sharing=self.plan.sharing)

    def _saved(self, rows: Sequence[Row]) -> int:
        sharing = self.plan.sharing
        return sum(row.token_count for row in rows) - Forest(rows, sharing).token_count if sharing else 0

    def _forward(self, rows: list[Row]) -> tuple[Batch, Scores]:
        training = self.scorer.training
        if self.graphs and (replayed := self.graphs.score(rows, training)):
            return replayed
        sharing = self.plan.sharing if self._saved(rows) else None
        batch = self.scorer.collate(rows, packing=self.plan.packing, sharing=sharing).to(self.devices.device)
        return batch, (self.trained if training else self.scorer)(batch)


def _is_out_of_memory(error: RuntimeError) -> bool:
    """The allocators of the CPU and of Apple's GPUs have no class for it."""
    return isinstance(error, torch.OutOfMemoryError) or bool(re.search("can't allocate|out of memory", str(error)))
