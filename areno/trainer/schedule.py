"""What each step is: its rows, its learning rate and its seed.

All three follow from the recipe and the step's number, which counts from 1. So a checkpoint has none of them to save.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from areno.data import Dataset, Row, TokenSequence
from areno.recipe.schema import Train


class Schedule:
    def __init__(self, settings: Train, data: Dataset) -> None:
        self.settings, self.data = settings, data
        self.steps = settings.total_steps(len(data))
        self._steps_per_epoch = math.ceil(len(data) / settings.batch_size)
        self._orders: dict[int, NDArray[np.int64]] = {}

    def rows(self, step: int) -> list[Row]:
        """An epoch visits each row once, so its last step may be short."""
        epoch, batch = divmod(step - 1, self._steps_per_epoch)
        size = self.settings.batch_size
        return [self.data[index] for index in self._order(epoch)[batch * size : (batch + 1) * size].tolist()]

    def visited(self) -> NDArray[np.int64]:
        """The sorted indices of the rows that some step uses."""
        return np.sort(self._order(0)[: self.steps * self.settings.batch_size])

    def sample(self, most_rows: int, *, apart: bool) -> list[list[Row]]:
        """The rows of some steps from all over the first epoch. With `apart`, each sequence is a row."""
        steps = min(self.steps, self._steps_per_epoch)
        batches = map(self.rows, range(1, steps + 1, math.ceil(steps * self.settings.batch_size / most_rows)))
        return [[part for row in rows for part in row.apart()] if apart else rows for rows in batches]

    def lr(self, step: int) -> float:
        """Rises to its peak, then falls towards its floor. Both ends stop short, since 0 would waste a step."""
        warmup = self.settings.warmup_steps(self.steps)
        if step <= warmup:
            return self.settings.lr * step / warmup
        progress = (step - 1 - warmup) / (self.steps - warmup)
        shapes = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
        return self.settings.min_lr + (self.settings.lr - self.settings.min_lr) * shapes[self.settings.schedule]

    def seed(self, step: int, rank: int) -> int:
        return int(np.random.SeedSequence([self.settings.seed, step, rank]).generate_state(1)[0])

    def saves(self, step: int) -> bool:
        return _multiple(step, self.settings.save_every)

    def evaluates(self, step: int) -> bool:
        return step in (0, self.steps) or _multiple(step, self.settings.eval_every)

    def _order(self, epoch: int) -> NDArray[np.int64]:
        if epoch not in self._orders:
            order = np.arange(len(self.data))
            if self.settings.shuffle:
                # numpy promises this generator's stream for all its releases, and not that of `default_rng`.
                np.random.RandomState([self.settings.seed, epoch]).shuffle(order)
            self._orders = {epoch: order}
        return self._orders[epoch]


def _multiple(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


def completed(prompts: Sequence[Row], count: int, length: int) -> list[Row]:
    """Stands for a step that is yet to be sampled: each prompt with `count` completions that have nothing in common."""
    starts, trained = [prompt.sequences[0] for prompt in prompts for _ in range(count)], np.ones(length, np.bool_)
    return [Row((own + TokenSequence(np.full(length, -1 - n, np.int32), trained),)) for n, own in enumerate(starts)]
