"""A step as `areno train` takes it, without a run around it."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from areno.data import Row, TokenSequence
from areno.engine import Needs
from areno.recipe.schema import Train
from areno.trainer.graphs import Graphs, Shape
from areno.trainer.optim.guard import GuardedOptimizer
from areno.trainer.scorer import Scorer


def loop_step(model: Any, ids: torch.Tensor) -> Callable[[], None]:
    """Packs the rows of `ids`, replays CUDA graphs, clips the gradient and steps AdamW. `model` is patched, in bf16.

    A graph's memory is not counted as allocated when it replays, so read the peak that this call leaves behind.
    """
    rows = [Row((TokenSequence(row, np.arange(len(row)) > 0),)) for row in ids.int().cpu().numpy()]
    scorer, optimizer = (
        Scorer(model, torch.bfloat16, Needs(summed=True)),
        GuardedOptimizer(model, Train(), torch.bfloat16),
    )
    graphs = Graphs(scorer, [Shape(ids.numel(), ids.numel())], rows[0], ids.device)

    def step() -> None:
        optimizer.zero_grad()
        batch, scores = graphs.score(rows, training=True)  # type: ignore[misc]
        loss = -scores.logprobs.sum() / batch.target_count
        loss.backward()
        optimizer.step(loss.detach(), lr=1e-5)

    return step
