"""How a method samples from the model in training."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from areno.data import Row
from areno.inference.generation import Sampler
from areno.recipe import Recipe


def sampler(model: Any, recipe: Recipe) -> Sampler:
    """To be kept for the whole run, so that its CUDA graphs are recorded once."""
    return Sampler(model, cuda_graphs=recipe.engine.cuda_graphs is not False)


def seeds(recipe: Recipe, step: int, rows: Iterable[tuple[int, Row]], count: int = 1) -> list[int]:
    """`count` for each row, from its place in the step. Neither resuming nor the number of devices changes them."""
    streams = (np.random.SeedSequence([recipe.train.seed, step, place, row.index]) for place, row in rows)
    return [int(seed) for stream in streams for seed in stream.generate_state(count)]
