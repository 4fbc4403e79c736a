"""After the last layer has mixed the tokens, only those that the loss reads still matter."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from areno.ops.attention.documents import Documents
from areno.ops.picks import pick

MOST_READ = 0.9
"""Where more of the tokens are read, picking them out would save nothing."""


def where_read(layer: Any, documents: Documents | None, finish: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """`finish(*inputs)`, which treats each token by itself. A batch of trees gets zeros where nothing will read it."""
    reads = documents.branches.reads if documents is not None and documents.branches else None
    if reads is None or reads.last_layer is not layer or len(reads.distinct.sources) > MOST_READ * inputs[0].shape[1]:
        return finish(*inputs)
    return pick(finish(*(pick(x, reads.distinct) for x in inputs)), reads.restored)
