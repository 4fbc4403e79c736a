"""What is told of a run's progress: metrics.jsonl, the progress bar, trackers and users' callbacks alike."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np

from areno.errors import RunStoppedError
from areno.recipe.user_code import describe

Metrics = dict[str, Any]
"""One record of metrics.jsonl: a step's, which has `lr`, or an evaluation's."""


class Listener:
    def hear(self, record: Metrics) -> bool | None:
        """Takes each record, in order, while the weights are still those of its step. True ends the run as finished."""
        raise NotImplementedError

    def turn_to(self, activity: str) -> None:
        """The loop goes on to "saving", "evaluating" or "training", and every step so far has been heard."""

    def close(self) -> None:
        """The loop has ended, in whatever way."""


class Callback(Listener):
    """A function that was given to `areno.train`."""

    def __init__(self, function: Callable[[Metrics], object]) -> None:
        self.function = function

    def hear(self, record: Metrics) -> bool:
        try:
            answer = self.function(copy.deepcopy(record))
        except OSError as error:  # which would be taken for a failure to write the run folder
            raise RunStoppedError(f"a callback raised {describe(error)}") from error
        # Not just any true value: `lambda record: file.write(...)` gives a count.
        return isinstance(answer, bool | np.bool_) and bool(answer)
