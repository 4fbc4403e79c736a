"""A pass without gradients as a CUDA graph, for one whose many short kernels take longer to launch than to run."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from areno import compat
from areno.engine.host_reads import host_reads


class Replayed:
    """Runs the first call, records the second, and replays it from then on. Graphs in one `pool` share their memory."""

    def __init__(self, forward: Callable[..., Any], pool: Any = None, recordable: bool | None = None) -> None:
        """One that is known to be `recordable` has run already, and its next call is recorded."""
        self.forward, self.pool, self.recordable = forward, pool, recordable
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, **inputs: Any) -> Any:
        if self.recordable is None:
            return self._try_out(inputs)
        if not self.recordable:
            return self.forward(**inputs)
        if self.graph is None:
            graph, self.inputs = torch.cuda.CUDAGraph(), compat.tree_map_only(Tensor, Tensor.clone, inputs)
            with torch.cuda.graph(graph, self.pool, capture_error_mode="thread_local"):
                self.output = self.forward(**self.inputs)
            self.graph = graph  # only now, for memory may run out halfway
        else:
            for recorded, given in zip(*map(compat.tree_leaves, (self.inputs, inputs)), strict=True):
                if isinstance(given, Tensor):
                    recorded.copy_(given)
        self.graph.replay()
        return self.output

    def _try_out(self, inputs: dict[str, Any]) -> Any:
        """Warms the kernels up, and learns whether the host waits for a value, as dynamic rotary scaling does."""
        with host_reads() as places:
            output = self.forward(**inputs)
        self.recordable = not places
        return output
