"""The one training loop."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from accelerate.utils import set_seed
from torch import Tensor

from areno.data import Dataset, Row
from areno.objectives.objective import Objective
from areno.trainer.checkpoints import Checkpoints
from areno.trainer.held_out import evaluate
from areno.trainer.learner import Learner
from areno.trainer.logging.journal import Journal
from areno.trainer.optim.guard import Optimizer
from areno.trainer.schedule import Schedule
from areno.trainer.stopping import stop_requests


def fit(
    learner: Learner,
    objective: Objective,
    optimizer: Optimizer,
    schedule: Schedule,
    held_out: Dataset | None,
    journal: Journal,
    checkpoints: Checkpoints,
    done: int,
) -> int:
    """Trains from step `done` to the last one, or until a signal comes. Gives the number of steps done.

    Nothing in a step waits for the device. The host runs ahead, and prepares the next step while this one computes.
    """

    def evaluate_if_due(step: int) -> None:
        if held_out and schedule.evaluates(step):
            with journal.pausing("evaluating"):
                journal.add_evaluation(step, evaluate(learner, objective, held_out))

    evaluate_if_due(done)
    with stop_requests() as signals:
        for step in range(done + 1, schedule.steps + 1):
            set_seed(schedule.seed(step, learner.devices.rank))
            lr = schedule.lr(step)
            rows, notes = objective.sample(learner, schedule.rows(step), step)
            updates = []
            for _ in range(objective.updates if objective.count(rows) else 0):
                means = learner.within_memory(partial(accumulate, learner, objective, optimizer, rows), rows)
                updates.append(means | optimizer.step(means["loss"], lr))
            journal.add_step(step, rows, updates, {"lr": lr, **notes})

            stopping = learner.devices.any(bool(signals)) and step < schedule.steps
            if stopping or schedule.saves(step):
                with journal.pausing("saving"):
                    checkpoints.save(step, optimizer.state())
            if stopping:
                return step
            evaluate_if_due(step)
    return schedule.steps


def accumulate(learner: Learner, objective: Objective, optimizer: Optimizer, rows: Sequence[Row]) -> dict[str, Tensor]:
    """Leaves the gradient of the rows' mean loss in the weights, and gives the objective's means.

    Every micro-batch on every device is divided by the same count, so how the rows are split does not matter.
    """
    optimizer.zero_grad()
    count, targets = objective.count(rows), sum(row.target_count for row in rows)
    sums: Any = Counter()
    # Devices average their gradients, and the sum is wanted.
    factor = optimizer.loss_scale * (learner.devices.count / count)
    for group, batch, (logprobs, auxiliary_loss), counts in learner.passes(rows):
        terms = objective.loss(group, batch, logprobs)
        loss = terms["loss"]
        if auxiliary_loss is not None:  # a router's balance, which is a mean over targets whatever `count` counts
            terms["auxiliary_loss"] = auxiliary_loss * (count * batch.target_count / targets)
            loss = loss + terms["auxiliary_loss"]
        (loss * counts * factor).backward()
        sums.update({name: value.detach().float() * counts for name, value in terms.items()})
    totals = learner.devices.sum(torch.stack(list(sums.values())))
    return dict(zip(sums, totals / count, strict=True))
