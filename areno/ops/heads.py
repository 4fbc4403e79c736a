"""How a kernel reads and writes some tokens of one head, in a tensor [batch, length, heads, dim].

Each token's heads lie side by side, and tokens are STRIDE apart. So a slice of a wider projection needs no copy.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from areno.ops.backend import has_large_shared_memory, power_of_two
from areno.ops.device import narrow, store


def tile_width(dim: int) -> int:
    """The columns of a tile that holds a whole head: a power of two, and enough for a matrix product."""
    return max(power_of_two(dim), 16)


def in_tiles(x: Tensor, tokens: int, columns: int) -> Any:
    """A descriptor with which Hopper's copy engine (TMA) moves tiles of `x`, where it can. Otherwise `x` itself.

    That engine needs no address or mask for each value, which leaves the registers to the arithmetic.
    """
    (batch, length, heads, dim), stride = x.shape, x.stride(1)
    if torch.compiler.is_compiling() or (x.element_size() != 2 and tokens > 1) or not has_large_shared_memory(x):
        return x
    if dim % 8 or stride % 8 or stride < heads * dim or x.data_ptr() % 16 or not x.numel():
        return x
    # Heads before tokens: only leading dimensions of size 1 drop from a tile without a trip through the registers.
    return TensorDescriptor(x, [batch, heads, length, dim], [length * stride, dim, stride, 1], [1, 1, tokens, columns])


@triton.jit
def _addresses(
    X: tl.tensor, place: tl.tuple, length: int,
    STRIDE: tl.constexpr, DIM: tl.constexpr, TOKENS: tl.constexpr, COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    row, head, first, start = place
    token, column = tl.arange(0, TOKENS)[:, None], tl.arange(0, COLUMNS)[None, :]
    X += (tl.cast(row, tl.int64) * length + first) * STRIDE + head * DIM + start
    return X + (token * STRIDE + column), (token < length - first) & (column < DIM - start)


@triton.jit
def load_head(
    X: tl.tensor, place: tl.tuple, length: int,
    STRIDE: tl.constexpr, DIM: tl.constexpr, TOKENS: tl.constexpr, COLUMNS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[TOKENS, COLUMNS] from `place`, which is (row, head, first token, first column). X may come from `in_tiles`.

    Whatever lies past the end of the row or of the head is 0.
    """
    if isinstance(X, tl.tensor):
        pointers, inside = _addresses(X, place, length, STRIDE, DIM, TOKENS, COLUMNS)
        tile = tl.load(pointers, inside, 0.0)
    else:
        tile = X.load([place[0], place[1], place[2], place[3]]).reshape(TOKENS, COLUMNS)
    return tile


@triton.jit
def store_head(
    X: tl.tensor, place: tl.tuple, length: int, STRIDE: tl.constexpr, DIM: tl.constexpr, tile: tl.tensor
) -> None:
    if isinstance(X, tl.tensor):
        pointers, inside = _addresses(X, place, length, STRIDE, DIM, tile.shape[0], tile.shape[1])
        store(pointers, tile, inside)
    else:
        X.store([place[0], place[1], place[2], place[3]], narrow(tile, X.dtype).reshape(X.block_shape))
