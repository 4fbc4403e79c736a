"""A model's forward pass as the loop sees it: a batch in, the log-probabilities of its targets out."""

from typing import Any

import torch
from torch import nn

from areno.data.batch import Batch
from areno.engine import Scores, score
from areno.models.precision import autocast


class Scorer(nn.Module):
    """The module that DDP wraps, FSDP shards and CUDA graphs capture."""

    def __init__(self, model: Any, dtype: torch.dtype, *, summed: bool = False, temperature: float = 1.0) -> None:
        super().__init__()
        self.model = model
        self.dtype, self.summed, self.temperature = dtype, summed, temperature

    def forward(self, batch: Batch) -> Scores:
        """One log-probability per target; or, in training with `summed`, only their sum."""
        with autocast(batch.targets.device, self.dtype):
            scores = score(
                self.model,
                batch.input_ids,
                position_ids=batch.position_ids,
                attention_mask=batch.attention_mask,
                rows=batch.rows,
                targets=batch.targets,
                summed=self.summed and self.training,
                temperature=self.temperature,
            )
        return scores._replace(logprobs=scores.logprobs.clone())  # FSDP hooks into it, and warns of a view
