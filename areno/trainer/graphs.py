"""The forward and the backward pass as CUDA graphs, for a few fixed shapes.

A small step is thousands of short kernels, and launching them takes longer than running them. A graph launches them
all at once. The two passes are separate graphs, so that the objective runs between them as ordinary code.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from areno import compat
from areno.data import Row
from areno.data.batch import Batch
from areno.data.prefixes import Forest, Sharing
from areno.engine import Scores
from areno.engine.host_reads import host_reads
from areno.trainer.scorer import Scorer

T = TypeVar("T")

GRADIENT_BYTES_AT_ONCE = 2**28


class Shape(NamedTuple):
    """What a packed micro-batch is padded to."""

    tokens: int
    targets: int
    tiles: int = 0
    """For a model with scans or convolutions, where prefixes are shared."""

    def holds(self, other: "Shape") -> bool:
        return all(own >= needed for own, needed in zip(self, other, strict=True))

    @classmethod
    def of(cls, rows: Sequence[Row], sharing: Sharing | None = None) -> "Shape":
        targets = sum(row.target_count for row in rows)
        if sharing is None:
            return cls(sum(row.token_count for row in rows), targets)
        forest = Forest(rows, sharing)
        return cls(forest.token_count, targets, forest.tile_count)


class NotCapturableError(Exception):
    """The passes work, but not as CUDA graphs."""


def host_read(scorer: Scorer, batch: Batch) -> str | None:
    """Evaluates and trains on the batch, and gives a place where the host waits for the GPU, if there is one.

    A capture that meets such a wait fails halfway, and may leave CUDA unusable. This spoils the gradients.
    """
    for _ in range(2):  # a wait that only fills a cache does not come again
        with host_reads() as places:
            with torch.no_grad():
                scorer.eval()(batch)
            scorer.train().rehearse(batch)
        if not places:
            return None
    return places[0]


class Graphs:
    """A graph for training at each shape, and one for evaluation at the largest.

    Only one runs at a time, so they share a pool of memory, and together take little more than the largest.
    The weights' gradients must exist: a replay adds to them. So does capturing, which also changes the scorer's mode.
    """

    def __init__(
        self, scorer: Scorer, shapes: Sequence[Shape], filler: Row, longest: int, device: torch.device,
        sharing: Sharing | None = None,
    ) -> None:  # fmt: skip
        """The graphs serve sequences of up to `longest` tokens. With `sharing` they all take trees, even plain ones."""

        def blank(shape: Shape) -> Batch:
            batch = self._collate([filler], shape).to(device)
            return replace(batch, documents=batch.documents._replace(longest=self._longest))

        self._scorer, self._sharing = scorer, sharing
        self._longest = min(longest, (sharing and sharing.longest) or longest)
        largest = max(shapes)
        with _on_side_stream(device):
            # Compiling kernels and making workspaces cannot be captured, so this trial also serves to warm up.
            if place := host_read(scorer, blank(largest)):
                raise NotCapturableError(f"the host waits for the GPU at {place}")
            torch.cuda.empty_cache()

            # Largest first: the others then fit into the blocks that it leaves in the pool.
            pool = torch.cuda.graph_pool_handle()
            try:
                self._training = {shape: _Graph(scorer, blank(shape), pool) for shape in sorted(shapes, reverse=True)}
                with torch.no_grad():
                    self._evaluation = {largest: _Graph(scorer.eval(), blank(largest), pool)}
            except RuntimeError as error:  # the same passes have just run, so the fault is the capture's
                raise NotCapturableError(f"capturing failed: {error}") from error

    def score(self, rows: Sequence[Row], training: bool) -> tuple[Batch, Scores] | None:
        """Replays the smallest graph that holds the rows, if any does. Call backward before calling this again."""
        graphs, needed = self._training if training else self._evaluation, Shape.of(rows, self._sharing)
        shape = min((shape for shape in graphs if shape.holds(needed)), default=None)
        if shape is None or max(len(sequence) for row in rows for sequence in row.sequences) > self._longest:
            return None
        batch = self._collate(rows, shape).to(graphs[shape].output.device)
        return batch, graphs[shape](batch)

    def _collate(self, rows: Sequence[Row], shape: Shape) -> Batch:
        padding = {"length": shape.tokens, "target_count": shape.targets, "tile_count": shape.tiles}
        return self._scorer.collate(rows, sharing=self._sharing, **padding)


class _Graph:
    """Reads `batch` and writes `output`; then, in training, reads `upstream` and adds to the weights' gradients.

    `output` is all the scores end to end, so that one hook gets the gradients of all of them.
    """

    def __init__(self, scorer: Scorer, batch: Batch, pool: Any) -> None:
        def forward() -> Tensor:
            scores = {name: value for name, value in scorer(batch)._asdict().items() if value is not None}
            self.shapes = {name: value.shape for name, value in scores.items()}
            return torch.cat([value.flatten() for value in scores.values()])

        self.batch = batch
        self.forward, output = _capture(forward, pool)
        self.output, self.upstream = output.detach(), torch.zeros_like(output)
        self.backward = None
        if scorer.training:
            self.backward, _ = _capture(lambda: _add_gradients(scorer, output, self.upstream), pool)

    def __call__(self, batch: Batch) -> Scores:
        for recorded, tensor in zip(self.batch.tensors(), batch.tensors(), strict=True):
            recorded.copy_(tensor)
        self.forward.replay()
        output = self.output.clone()  # the next graph may use this memory
        if self.backward is not None:
            output.requires_grad_().register_hook(self._replay_backward)
        parts = zip(self.shapes.items(), output.split([shape.numel() for shape in self.shapes.values()]), strict=True)
        return Scores(**{name: part.view(shape) for (name, shape), part in parts})

    def _replay_backward(self, gradient: Tensor) -> None:
        assert self.backward is not None
        self.upstream.copy_(gradient)
        self.backward.replay()


def _add_gradients(scorer: Scorer, output: Tensor, upstream: Tensor) -> None:
    """`output.backward(upstream)`. Adapters are hundreds of small matrices, so theirs are added in a few kernels."""
    weights = [weight for weight in scorer.parameters() if weight.requires_grad]
    if sum(weight.nbytes for weight in weights) > GRADIENT_BYTES_AT_ONCE:
        output.backward(upstream)
        return
    gradients = torch.autograd.grad(output, weights, upstream, materialize_grads=True)
    compat.foreach_add_([weight.grad for weight in weights], gradients)


@contextmanager
def _on_side_stream(device: torch.device) -> Iterator[None]:
    """The default stream cannot be captured."""
    stream = torch.cuda.Stream(device)
    stream.wait_stream(torch.cuda.current_stream())
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        torch.cuda.current_stream().wait_stream(stream)


def _capture(work: Callable[[], T], pool: Any) -> tuple[torch.cuda.CUDAGraph, T]:
    """Like `torch.cuda.graph`, which would also empty the allocator's cache for each capture."""
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(pool, capture_error_mode="thread_local")  # NCCL's watchdog thread goes on polling
    try:
        return graph, work()
    finally:
        graph.capture_end()
