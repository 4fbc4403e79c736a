"""After the last layer has mixed the tokens, only those that the loss reads still matter."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from areno.ops.attention.documents import Documents, Reads
from areno.ops.picks import Picks, pick

MOST_READ = 0.9
"""Where more of the tokens are read, picking them out would save nothing."""


def with_reads(documents: Documents, last_layer: nn.Module, predictors: Tensor, is_real: Tensor) -> Documents:
    """For a loss that reads the real ones of `predictors` [N]. The shapes follow from N, so the host does not wait."""
    (rows, tokens), count = documents.starts.shape, len(predictors)
    if rows > 1 or not 0 < count <= MOST_READ * tokens:
        return documents
    numbers = torch.arange(count, dtype=torch.int32, device=predictors.device)
    # In a tree a token may predict several targets. The last of them stands for it.
    places = numbers.new_full((tokens,), -1).scatter_reduce_(0, predictors, numbers.where(is_real, -1), "amax")
    sources = predictors.int().where(places[predictors] == numbers, -1)
    picked, restored = (Picks(a, b, torch.full_like(a, -1)) for a, b in ((sources, places), (places, sources)))
    return documents._replace(reads=Reads(last_layer, picked, restored))


def where_read(layer: Any, documents: Documents | None, finish: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """`finish(*inputs)`, which treats each token by itself, with zeros where nothing will read it."""
    reads = None if documents is None else documents.reads
    if reads is None or reads.last_layer is not layer:
        return finish(*inputs)
    return pick(finish(*(pick(x, reads.picked) for x in inputs)), reads.restored)
