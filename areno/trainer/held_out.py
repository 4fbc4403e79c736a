"""An objective's means over held-out rows."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import islice
from typing import Any

import torch

from areno.data import Row
from areno.objectives.objective import Objective, loss_sums
from areno.trainer.learner import Learner

ROWS_AT_ONCE = 512


def evaluate(learner: Learner, objective: Objective, rows: Iterable[Row]) -> dict[str, float]:
    """`eval_loss` and the objective's other metrics. What `collect` notes, such as a reward, is a mean over rows."""
    sums: Any = Counter()
    notes: Any = Counter()
    count, seen, remaining = 0, 0, iter(rows)
    while chunk := list(islice(remaining, ROWS_AT_ONCE)):
        collected, noted = objective.collect(learner, chunk, 0)
        notes.update({name: value * len(chunk) for name, value in noted.items() if isinstance(value, int | float)})
        seen += len(chunk)
        if objective.count(collected):
            sums.update(learner.within_memory(partial(_sums, learner, objective, collected), collected))
            count += objective.count(collected)
    means = {name: value / count for name, value in sums.items()} | {
        name: value / seen for name, value in notes.items()
    }
    return {f"eval_{name}": value for name, value in means.items()}


def _sums(learner: Learner, objective: Objective, rows: Sequence[Row]) -> dict[str, float]:
    sums: Any = Counter()
    with learner.evaluating():
        for group, batch, scores, counts in learner.passes(rows):
            terms = loss_sums(objective, group, batch, scores)
            sums.update({name: value.float() * counts for name, value in terms.items()})
    return dict(zip(sums, learner.devices.sum(torch.stack(list(sums.values()))).tolist(), strict=True))
