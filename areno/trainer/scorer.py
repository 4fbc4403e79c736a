"""A model's forward pass as the loop sees it: a batch in, the scores of its targets out."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from areno.data.batch import Batch
from areno.engine import Needs, Scores, score
from areno.models.precision import autocast


class Scorer(nn.Module):
    """The module that DDP wraps, FSDP shards and CUDA graphs capture."""

    def __init__(self, model: Any, dtype: torch.dtype, needs: Needs) -> None:
        super().__init__()
        self.model, self.dtype, self.needs = model, dtype, needs

    def forward(self, batch: Batch) -> Scores:
        needs = self.needs if self.training else replace(self.needs, summed=False)
        with autocast(batch.targets.device, self.dtype):
            scores = score(self.model, batch.model_inputs, batch.documents, batch.predictors, batch.targets, needs)
        return scores._replace(logprobs=scores.logprobs.clone())  # FSDP hooks into it, and warns of a view

    def rehearse(self, batch: Batch) -> None:
        """A forward and a backward pass through all that an objective gets, which spoils the gradients."""
        torch.stack([value.sum() for value in self(batch) if value is not None]).sum().backward()
