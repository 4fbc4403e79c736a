"""Which of a run's evaluations is the best."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from areno.recipe import Recipe


class Criterion(NamedTuple):
    metric: str
    """A key of an evaluation's record."""
    sign: int
    """1 where the highest value is the best, and -1 where the lowest is."""

    @classmethod
    def of(cls, recipe: Recipe) -> "Criterion":
        name = recipe.best_metric
        metric = "eval_" + name.removeprefix("-").removeprefix("eval_")
        is_cost = re.match(r"eval_(\w*loss|cut_off|truncated)($|/)", metric)
        return cls(metric, -1 if is_cost or name.startswith("-") else 1)

    def best(self, records: Iterable[Mapping[str, Any]]) -> dict[str, Any] | None:
        """The metric, step and value of the first of the best evaluations, as run.json has them."""
        rated = [record for record in records if record.get(self.metric) is not None]
        found = max(rated, key=lambda record: self.sign * record[self.metric], default=None)
        return {"metric": self.metric, "step": found["step"], "value": found[self.metric]} if found else None
