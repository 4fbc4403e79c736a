"""bitsandbytes' 4-bit weights, unpacked for the length of one product."""

from typing import Any, NamedTuple

from torch import Tensor

from areno.ops.backend import use_triton
from areno.ops.frozen.dense import stacked, sum_of_products


class FourBit(NamedTuple):
    parts: tuple[Tensor, ...]
    states: tuple[Any, ...]
    """Each part's `QuantState`."""

    def forward(self, x: Tensor, left: Tensor | None = None, right: Tensor | None = None) -> Tensor:
        return sum_of_products(x, self._unpacked().to(x.dtype).T, left, right)

    def backward(self, dy: Tensor, left: Tensor | None = None, right: Tensor | None = None) -> Tensor:
        return sum_of_products(dy, self._unpacked().to(dy.dtype), left, right)

    def _unpacked(self) -> Tensor:
        if not use_triton(self.parts[0]):
            from bitsandbytes.functional import dequantize_4bit

            return stacked([dequantize_4bit(part.data, state) for part, state in zip(*self, strict=True)])
        from areno.ops.frozen.nf4_kernels import unpack

        return unpack(self.parts, self.states)
