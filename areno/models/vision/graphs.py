"""A frozen tower's pass as a CUDA graph, for each size of image that keeps coming.

A small image is hundreds of short kernels. Between them transformers' towers read sizes on the host, which a graph
cannot do. But those follow from the image's size. So a trace keeps only the operators that the pixels reach, with all
else that they take as constants, and the graph is of that trace.
"""

from collections import Counter
from collections.abc import Callable, Hashable
from operator import getitem
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.weak import WeakTensorKeyDictionary

from areno import compat
from areno.engine.host_reads import runs_without_waiting
from areno.engine.replay import Replayed

MOST_SIZES = 8
MOST_VALUES = 2**23
"""In an image's pixels. With more, the kernels outlast their launches, and a graph would only hold memory."""
TIMES_SEEN = 3
"""Of a size, when it gets its graph."""

Pass = Callable[[Tensor], Tensor]
"""From pixels to features."""


class TowerGraphs:
    def __init__(self) -> None:
        self._seen: Counter[Hashable] = Counter()
        self._graphs: dict[Hashable, Replayed] = {}
        self._pool = torch.cuda.graph_pool_handle()

    def is_due(self, size: Hashable, pixels: Tensor) -> bool:
        """Counts an image, and says whether to `record` with it."""
        self._seen[size] += 1
        return self._seen[size] == TIMES_SEEN and len(self._graphs) < MOST_SIZES and pixels.numel() <= MOST_VALUES

    def record(self, size: Hashable, forward: Pass, pixels: Tensor) -> None:
        """Keeps the graph only if it gives, for other pixels than it was traced on, the very bits of `forward`."""
        trace = traced(forward, -pixels)
        graph = Replayed(trace, self._pool, recordable=runs_without_waiting(lambda: trace(pixels)))
        if graph.recordable and torch.equal(graph(pixels=pixels), forward(pixels)):
            self._graphs[size] = graph

    def run(self, size: Hashable, forward: Pass, pixels: Tensor) -> Tensor:
        return self._graphs[size](pixels=pixels).clone() if size in self._graphs else forward(pixels)


def traced(forward: Pass, pixels: Tensor) -> Callable[..., Tensor]:
    with _Trace(pixels) as trace:
        features = forward(pixels)
    trace.graph.output(trace.nodes[features])
    return fx.GraphModule(trace.constants, trace.graph)


class _Trace(compat.TorchDispatchMode):
    def __init__(self, pixels: Tensor) -> None:
        super().__init__()
        self.graph, self.constants, self._device = fx.Graph(), dict[str, Tensor](), pixels.device
        self.nodes = WeakTensorKeyDictionary({pixels: self.graph.placeholder("pixels")})

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **kwargs or {})
        if any(isinstance(x, Tensor) and x in self.nodes for x in compat.tree_leaves((args, kwargs))):
            given = compat.tree_map_only(Tensor, self._node, (args, kwargs))
            self._name(result, self.graph.call_function(operator, *given))
        return result

    def _node(self, x: Tensor) -> fx.Node:
        if x in self.nodes:
            return self.nodes[x]
        name = f"constant_{len(self.constants)}"
        # Detached, a weight keeps its memory if the tower moves. Indices may come from the host.
        self.constants[name] = x.detach().to(self._device if x.ndim else x.device)
        return self.graph.get_attr(name)

    def _name(self, result: Any, node: fx.Node) -> None:
        if isinstance(result, Tensor):
            self.nodes[result] = node
        elif isinstance(result, tuple | list):
            for index, part in enumerate(result):
                self._name(part, self.graph.call_function(getitem, (node, index)))
