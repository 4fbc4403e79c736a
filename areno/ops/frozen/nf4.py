"""bitsandbytes' 4-bit weights, unpacked for the length of one product."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from areno.ops.frozen.dense import sum_of_products


class FourBit(NamedTuple):
    parts: tuple[Tensor, ...]
    states: tuple[Any, ...]
    """Each part's `QuantState`."""

    def forward(self, x: Tensor, left: Tensor | None = None, right: Tensor | None = None) -> Tensor:
        return sum_of_products(x, self._unpacked().to(x.dtype).T, left, right)

    def backward(self, dy: Tensor, left: Tensor | None = None, right: Tensor | None = None) -> Tensor:
        return sum_of_products(dy, self._unpacked().to(dy.dtype), left, right)

    def _unpacked(self) -> Tensor:
        from bitsandbytes.functional import dequantize_4bit

        first, heights = self.states[0], [state.shape[0] for state in self.states]
        matrix = torch.empty(sum(heights), first.shape[1], dtype=first.dtype, device=self.parts[0].device)
        for part, state, rows in zip(self.parts, self.states, matrix.split(heights), strict=True):
            if matrix.is_cuda:
                dequantize_4bit(part.data, state, out=rows)
            else:  # where bitsandbytes takes no `out`
                rows.copy_(dequantize_4bit(part.data, state))
        return matrix
