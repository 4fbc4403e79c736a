"""A patched model's forward passes over tokens that follow those in its cache."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from areno import compat
from areno.engine.registry import unwrapped
from areno.engine.replay import Replayed
from areno.layers.head import Head
from areno.layers.role import role_of
from areno.ops.backend import ceil_div, has_large_shared_memory, power_of_two
from areno.ops.decoding.cache import NEW, Cache, Continuation, Place

FEWEST_ROWS = 16
"""Of a graph, if the cache has so many slots. A step takes no longer for 16 rows than for one."""
FEWEST_TOKENS, MOST_TOKENS = 16, 8192
"""Of each row and of all, in a graph that reads prompts. Its activations keep their memory for good."""
LAUNCH_BOUND = 1e11
"""Tokens times weights per layer, below which a consumer card runs a pass in less time than the host launches it."""
LARGE_CARD = 6
"""How many times as fast an H100 is."""


class Decoder:
    """On a GPU it records a pass once for each of a few shapes. The graphs outlive the cache's memory."""

    def __init__(self, model: Any, *, cuda_graphs: bool) -> None:
        self.root, self.cache = unwrapped(model), Cache()
        is_sharded = any(isinstance(module, FSDPModule) for module in model.modules())
        self._records = cuda_graphs and self.device.type == "cuda" and not is_sharded
        self._passes: dict[tuple[int, int, bool], Replayed] = {}
        self._addresses: list[int] = []
        self._most_tokens = 0.0

    @property
    def device(self) -> torch.device:
        return self.root.device

    def follow_weights(self) -> None:
        """A graph reads each weight where it was at the time. If one has moved since, the graphs are recorded anew."""
        if self._records and (addresses := compat.addresses(self.root)) != self._addresses:
            self._passes, self._addresses, self._pool = {}, addresses, torch.cuda.graph_pool_handle()
            self._most_tokens = _launch_bound_tokens(self.root)

    def read(self, pieces: Sequence[Sequence[int]], places: Sequence[Place]) -> Tensor:
        """The logits [rows, vocabulary] after each row's piece of ids."""
        rows, width = len(pieces), max(map(len, pieces))
        padded = _rounded_up(rows), _rounded_up(max(width, FEWEST_TOKENS))
        if records := math.prod(padded) <= self._most_tokens:
            rows, width = padded
        idle, is_opening = rows - len(pieces), not any(place.past for place in places)
        ids = self.sent([[*piece, *[0] * (width - len(piece))] for piece in [*pieces, *[()] * idle]])
        places = [place._replace(new=len(piece)) for place, piece in zip(places, pieces, strict=True)]
        return self._logits(ids, self.table(places + [Place()] * idle), is_opening, records)[: len(pieces)]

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
        """The logits after one token for each row."""
        return self._logits(tokens[:, None], table, False, self._records)

    def _logits(self, ids: Tensor, table: Tensor, is_opening: bool, records: bool) -> Tensor:
        """The head stays out of the graphs, or each would keep its logits."""
        head = role_of(self.root)
        assert isinstance(head, Head)
        forward: Callable[..., Tensor] = partial(_last_hidden, head, self.root, self.cache, is_opening)
        if records:
            forward = self._passes.setdefault((len(ids), ids.shape[1], is_opening), Replayed(forward, self._pool))
        return head.logits(self.root, forward(ids=ids, table=table))


def _last_hidden(head: Head, root: Any, cache: Cache, is_opening: bool, ids: Tensor, table: Tensor) -> Tensor:
    continuation = Continuation(cache, table, is_opening=is_opening)
    inputs = {"input_ids": ids, "position_ids": continuation.positions(ids.shape[1]), "continuation": continuation}
    hidden = head.run_backbone(root, inputs).last_hidden_state
    if ids.shape[1] > 1:
        hidden = hidden.take_along_dim((table[:, NEW, None, None].long() - 1).clamp(min=0), 1)
    return hidden[:, 0]


def _launch_bound_tokens(root: Any) -> float:
    per_layer = root.num_parameters(exclude_embeddings=True) / root.config.get_text_config().num_hidden_layers
    speed = LARGE_CARD if has_large_shared_memory(next(root.parameters())) else 1
    return min(speed * LAUNCH_BOUND / per_layer, MOST_TOKENS)


def _rounded_up(size: int) -> int:
    """To a power of two, or to one and a half times one."""
    step = max(power_of_two(size) // 4, 1)
    return ceil_div(size, step) * step
