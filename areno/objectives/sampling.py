"""How a method samples from the model in training."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

from areno.data import Row
from areno.inference.generation import Completion, generate
from areno.recipe import Recipe


def sampler(model: Any, recipe: Recipe, **options: Any) -> Callable[..., list[Completion]]:
    """`generate` with these options, in batches that suit the device."""
    batch_size, cuda_graphs = 256 if model.device.type == "cuda" else 64, recipe.engine.cuda_graphs is not False
    return partial(generate, model, batch_size=batch_size, cuda_graphs=cuda_graphs, **options)


def seeds(recipe: Recipe, step: int, rows: Iterable[tuple[int, Row]], count: int = 1) -> list[int]:
    """`count` for each row, from its place in the step. Neither resuming nor the number of devices changes them."""
    streams = (np.random.SeedSequence([recipe.train.seed, step, place, row.index]) for place, row in rows)
    return [int(seed) for stream in streams for seed in stream.generate_state(count)]
