"""One linear layer of every expert."""

from typing import NamedTuple

from torch import Tensor

from areno.ops.experts.four_bit import FourBit
from areno.ops.lora.adapters import Adapter


class Projection(NamedTuple):
    weight: Tensor | FourBit
    """[experts, out, in]. It may be the transposed view of [experts, in, out]."""
    adapter: Adapter | None = None
    """With A [experts, rank, in] and B [experts, out, rank], in any precision."""
    bias: Tensor | None = None
    """[experts, out]"""
