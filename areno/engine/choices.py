"""Lets two forward passes be compared although the model makes discrete choices."""

from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class SameChoices(TorchFunctionMode):
    """A context to enter twice. The second time, each `topk` picks the places that it picked the first time.

    Rounding decides a router's near ties, and a token sent to another expert changes far more than rounding does.
    """

    def __init__(self) -> None:
        super().__init__()
        self._picked: dict[tuple[torch.Size, ...], deque[Tensor]] = defaultdict(deque)
        self._entries = 0

    def __enter__(self) -> "SameChoices":
        self._entries += 1
        return super().__enter__()

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in (torch.topk, Tensor.topk) or not args:
            return result
        scores, dim = args[0], args[2] if len(args) > 2 else (kwargs or {}).get("dim", -1)
        picked = self._picked[scores.shape, result.indices.shape]  # one pass may leave out the calls of an indexer
        if self._entries == 1:
            picked.append(result.indices.clone())
        elif picked:
            indices = picked.popleft()
            return torch.return_types.topk((scores.gather(dim, indices), indices))
        return result
