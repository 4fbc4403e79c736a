"""A patched model's forward passes over tokens that follow those in its cache."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from areno.engine.registry import unwrapped
from areno.engine.replay import Replayed
from areno.layers.head import Head
from areno.layers.role import role_of
from areno.ops.backend import power_of_two
from areno.ops.decoding.cache import NEW, Cache, Continuation, Place

FEWEST_ROWS = 16
"""Of a graph, if the cache has so many slots. A step takes no longer for 16 rows than for one."""


class Decoder:
    """On a GPU it records a step once for each power of two of rows. The graphs outlive the cache's memory."""

    def __init__(self, model: Any, *, cuda_graphs: bool) -> None:
        self.root, self.cache = unwrapped(model), Cache()
        is_sharded = any(isinstance(module, FSDPModule) for module in model.modules())
        self._records = cuda_graphs and self.device.type == "cuda" and not is_sharded
        self._steps: dict[int, Callable[..., Tensor]] = {}
        self._addresses: list[int] = []

    @property
    def device(self) -> torch.device:
        return self.root.device

    def follow_weights(self) -> None:
        """A graph reads each weight where it was at the time. If one has moved since, the graphs are recorded anew."""
        addresses = [tensor.data_ptr() for tensor in chain(self.root.parameters(), self.root.buffers())]
        if self._records and addresses != self._addresses:
            self._steps, self._addresses, self._pool = {}, addresses, torch.cuda.graph_pool_handle()

    def read(self, pieces: Sequence[Sequence[int]], places: Sequence[Place]) -> Tensor:
        """The logits [rows, vocabulary] after each row's piece of ids."""
        width = max(map(len, pieces))
        ids = self.sent([[*piece, *[0] * (width - len(piece))] for piece in pieces])
        table = self.table([place._replace(new=len(piece)) for place, piece in zip(places, pieces, strict=True)])
        return _forward(self.root, self.cache, ids, table, is_opening=not any(place.past for place in places))

    def table(self, places: Sequence[Place]) -> Tensor:
        return self.sent(places, torch.int32)

    def sent(self, values: Sequence[Any], dtype: torch.dtype = torch.int64) -> Tensor:
        """On the device, without waiting for the work that it has queued."""
        on_host = torch.tensor(values, dtype=dtype, pin_memory=self.device.type == "cuda")
        return on_host.to(self.device, non_blocking=self.device.type == "cuda")

    def rows_of_step(self, count: int) -> int:
        """What a step of `count` rows must be padded to, with idle ones."""
        return power_of_two(max(count, min(self.cache.slots, FEWEST_ROWS))) if self._records else count

    def step(self, tokens: Tensor, table: Tensor) -> Tensor:
        """The logits after one token for each row. They last until the next step."""
        if len(tokens) not in self._steps:
            forward = partial(_forward, self.root, self.cache)
            self._steps[len(tokens)] = Replayed(forward, self._pool) if self._records else forward
        return self._steps[len(tokens)](ids=tokens[:, None], table=table)


def _forward(root: Any, cache: Cache, ids: Tensor, table: Tensor, *, is_opening: bool = False) -> Tensor:
    head, continuation = role_of(root), Continuation(cache, table, is_opening=is_opening)
    assert isinstance(head, Head)
    inputs = {"input_ids": ids, "position_ids": continuation.positions(ids.shape[1]), "continuation": continuation}
    hidden = head.run_backbone(root, inputs).last_hidden_state
    if ids.shape[1] > 1:
        hidden = hidden.take_along_dim(table[:, NEW, None, None].long() - 1, 1)
    return head.logits(root, hidden[:, 0])
