"""One long document in PyTorch's kernels, for a run that need not repeat bit for bit.

Their backward pass takes five products where ours takes seven, because it adds up the queries' gradient with atomics.
"""

from contextlib import nullcontext
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from areno import compat
from areno.ops import stash
from areno.ops.attention import reference

GRAIN = 512
"""Lengths are padded to a multiple of this, since cuDNN prepares its kernel anew for each."""


def attend_in_pytorch(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    length, layer = q.shape[1], stash.current()
    if padding := -length % GRAIN:
        q, k, v = (F.pad(x, (0, 0, 0, 0, 0, padding)) for x in (q, k, v))
    with _Once(layer) if layer and layer.keeps_attention else nullcontext():
        return reference.causal_attention(q, k, v, None, scale)[:, :length]


class _Once(compat.TorchDispatchMode):
    """Hands a checkpointed layer's second run the results of whichever kernel SDPA picked in the first."""

    def __init__(self, layer: stash.Stash) -> None:
        super().__init__()
        self._layer = layer

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def compute() -> Any:
            return operator(*args, **kwargs or {})

        return self._layer.once(compute) if "scaled_dot_product" in operator.name() else compute()
