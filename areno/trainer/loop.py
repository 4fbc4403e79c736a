"""The one training loop."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from accelerate.utils import set_seed
from torch import Tensor

from areno.data import Row
from areno.objectives.objective import Objective, loss_sums
from areno.trainer.checkpoints import Checkpoints
from areno.trainer.learner import Learner
from areno.trainer.logging.journal import Journal
from areno.trainer.optim.guard import GuardedOptimizer
from areno.trainer.schedule import Schedule
from areno.trainer.stopping import stop_requests


def fit(
    learner: Learner,
    objective: Objective,
    optimizer: GuardedOptimizer,
    schedule: Schedule,
    evaluate: Callable[[], dict[str, float]] | None,
    journal: Journal,
    checkpoints: Checkpoints,
    done: int,
) -> int:
    """Trains on from step `done` until the last, a listener or a signal ends it. Gives the number of steps done.

    Nothing in a step leaves the device idle. The host runs ahead, and prepares the next step while this one computes.
    """

    def evaluate_at(step: int) -> None:
        if evaluate:
            with journal.pausing("evaluating"):
                journal.add_evaluation(step, evaluate())

    if schedule.evaluates(done):
        evaluate_at(done)
    with stop_requests() as signals:
        while done < schedule.steps and not journal.enough:
            step = done + 1
            set_seed(schedule.seed(step, learner.devices.rank))
            lr = schedule.lr(step)
            learner.look_ahead(partial(schedule.rows, step + 1))
            rows, notes = objective.collect(learner, schedule.rows(step), step)
            updates = update(learner, objective, optimizer, journal, rows, lr)
            if journal.enough:
                break
            journal.add_step(step, rows, updates, {"lr": lr, **notes})
            done = step

            stopping = learner.devices.any(bool(signals)) and step < schedule.steps
            if stopping or schedule.saves(step):
                with journal.pausing("saving"):
                    checkpoints.save(step, optimizer.state())
            if stopping and not journal.enough:
                return done
            if schedule.evaluates(step):
                evaluate_at(step)
        if not schedule.evaluates(done):  # a run that ends early also ends with an evaluation
            evaluate_at(done)
    return done


def update(
    learner: Learner,
    objective: Objective,
    optimizer: GuardedOptimizer,
    journal: Journal,
    rows: Sequence[Row],
    lr: float,
) -> list[dict[str, Tensor]]:
    """Makes a step's optimiser updates, and gives the scalars of each.

    The step before is reported between the backward pass and the update. The device has that pass to work on meanwhile,
    and if a listener then ends the run, the weights are still those of the step that it saw.
    """
    updates = []
    for _ in range(objective.updates if objective.count(rows) else 0):
        means = learner.within_memory(partial(accumulate, learner, objective, optimizer, rows), rows)
        journal.catch_up()
        if journal.enough:
            break
        updates.append(means | optimizer.step(means["loss"], lr))
    journal.catch_up()  # for a step that has nothing to learn from
    return updates


def accumulate(
    learner: Learner, objective: Objective, optimizer: GuardedOptimizer, rows: Sequence[Row]
) -> dict[str, Tensor]:
    """Leaves the gradient of the rows' mean loss in the weights, and gives the objective's means.

    Every micro-batch on every device is divided by the same count, so how the rows are split does not matter.
    """
    optimizer.zero_grad(release=learner.releases_gradients)
    count, targets = objective.count(rows), sum(row.target_count for row in rows)
    sums: Any = Counter()
    # Devices average their gradients, and the sum is wanted.
    factor = optimizer.loss_scale * (learner.devices.count / count)
    for group, batch, scores, counts in learner.passes(rows):
        terms = loss_sums(objective, group, batch, scores)
        loss = terms["loss"]
        if scores.auxiliary_loss is not None:  # a router's balance: a mean over targets, whatever `count` counts
            terms["auxiliary_loss"] = scores.auxiliary_loss * (count * batch.target_count / targets)
            loss = loss + terms["auxiliary_loss"]
        (loss * counts * factor).backward()
        sums.update({name: value.detach().float() * counts for name, value in terms.items()})
    totals = learner.devices.sum(torch.stack(list(sums.values())))
    return dict(zip(sums, totals / count, strict=True))
