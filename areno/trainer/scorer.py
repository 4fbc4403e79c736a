"""A model's forward pass as the loop sees it: a batch in, the scores of its targets out."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from areno.data import Row
from areno.data.batch import Batch, collate
from areno.data.prefixes import Sharing
from areno.data.shared_batch import collate_shared
from areno.engine import Needs, Scores, score
from areno.engine.images import features_in_place
from areno.models.precision import autocast
from areno.models.vision.inputs import with_images
from areno.models.vision.tower import Tower
from areno.ops import stash


class Scorer(nn.Module):
    """The module that DDP wraps, FSDP shards and CUDA graphs capture."""

    def __init__(self, model: Any, dtype: torch.dtype, needs: Needs, *, repeatable: bool = True) -> None:
        super().__init__()
        self.model, self.dtype, self.needs, self.repeatable = model, dtype, needs, repeatable
        self.tower: Tower | None = None
        """Set if some rows have images. Every batch then has the same inputs, as a CUDA graph needs."""

    def collate(self, rows: Sequence[Row], sharing: Sharing | None = None, tile_count: int = 0, **layout: Any) -> Batch:
        """As `collate`, or with `sharing` as `collate_shared`, which always packs."""
        if sharing:
            layout.pop("packing", None)
            return collate_shared(rows, sharing, tile_count=tile_count, **layout)
        batch = collate(rows, **layout)
        if not self.repeatable and batch.token_count == len(rows[0].sequences[0]) >= stash.LONG_ROW:
            batch = replace(batch, documents=batch.documents._replace(is_one_long=True))
        return with_images(batch, rows, self.tower) if self.tower else batch

    def forward(self, batch: Batch) -> Scores:
        needs = self.needs if self.training else replace(self.needs, summed=False)
        with autocast(batch.targets.device, self.dtype), features_in_place(self.model, batch.model_inputs) as inputs:
            scores = score(self.model, inputs, batch.documents, batch.predictors, batch.targets, needs)
        return scores._replace(logprobs=scores.logprobs.clone())  # FSDP hooks into it, and warns of a view

    def rehearse(self, batch: Batch) -> None:
        """A forward and a backward pass through all that an objective gets, which spoils the gradients."""
        torch.stack([value.sum() for value in self(batch) if value is not None]).sum().backward()
