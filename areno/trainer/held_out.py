"""An evaluation: an objective's means over the held-out rows, and the scores of the model's answers to some of them."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from areno.data import Row
from areno.objectives.objective import Objective, loss_sums
from areno.runs.held_out import HeldOut
from areno.trainer.learner import Learner
from areno.trainer.quiz import Quiz

ROWS_AT_ONCE = 512

BY_SOURCE = ("loss", "reward")


def evaluate(learner: Learner, objective: Objective, held_out: HeldOut, quiz: Quiz | None) -> dict[str, float]:
    """`eval_loss` and the other metrics. With several sources, also `eval_loss/SOURCE`."""
    totals = {source: _totals(learner, objective, rows) for source, rows in held_out.items()}
    sums: Any = Counter()
    counts: Any = Counter()
    for own_sums, own_counts in totals.values():
        sums.update(own_sums)
        counts.update(own_counts)
    means = {name: sums[name] / counts[name] for name in sums}
    for source, (sums, counts) in totals.items() if len(totals) > 1 else ():
        means |= {f"{name}/{source}": sums[name] / counts[name] for name in BY_SOURCE if name in sums}
    if quiz and quiz.turns:
        with learner.generating() as model:
            means |= quiz.scores(learner.spread(partial(quiz.answer, model, cuda_graphs=False), quiz.turns))
    return {f"eval_{name}": value for name, value in means.items()}


def _totals(learner: Learner, objective: Objective, rows: Sequence[Row]) -> tuple[Any, Any]:
    """Each metric's sum, and what that is to be divided by. What `collect` notes, such as a reward, counts rows."""
    sums: Any = Counter()
    counts: Any = Counter()
    for start in range(0, len(rows), ROWS_AT_ONCE):
        chunk = rows[start : start + ROWS_AT_ONCE]
        collected, noted = objective.collect(learner, chunk, 0)
        if count := objective.count(collected):
            terms = learner.within_memory(partial(_sums, learner, objective, collected), collected)
            sums.update(terms)
            counts.update(dict.fromkeys(terms, count))
        notes = {name: value * len(chunk) for name, value in noted.items() if isinstance(value, int | float)}
        sums.update(notes)
        counts.update(dict.fromkeys(notes, len(chunk)))
    return sums, counts


def _sums(learner: Learner, objective: Objective, rows: Sequence[Row]) -> dict[str, float]:
    sums: Any = Counter()
    with learner.evaluating():
        for group, batch, scores, counts in learner.passes(rows):
            terms = loss_sums(objective, group, batch, scores)
            sums.update({name: value.float() * counts for name, value in terms.items()})
    return dict(zip(sums, learner.devices.sum(torch.stack(list(sums.values()))).tolist(), strict=True))
