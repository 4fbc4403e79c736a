"""What the forward and backward kernels of attention share. Tensors are dense [batch, length, heads, dim]."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from areno.ops.backend import has_large_shared_memory, power_of_two
from areno.ops.device import LOG2_E, dot, store, tanh

LARGEST_TILE = tl.constexpr(128)


def in_tiles(x: Tensor, tokens: int) -> Any:
    """A descriptor with which Hopper's copy engine (TMA) loads tiles of `x`, where it can. Otherwise `x` itself.

    That engine needs no address or mask for each value, which leaves the registers to the arithmetic.
    """
    batch, length, heads, dim = x.shape
    if torch.compiler.is_compiling() or x.element_size() != 2 or not has_large_shared_memory(x):
        return x
    if dim % 8 or x.data_ptr() % 16 or not x.numel():
        return x
    # Heads before tokens: only leading dimensions of size 1 drop from a tile without a trip through the registers.
    shape, strides = [batch, heads, length, dim], [length * heads * dim, dim, heads * dim, 1]
    return TensorDescriptor(x, shape, strides, [1, 1, tokens, max(power_of_two(dim), 16)])


@triton.jit
def _addresses(
    X: tl.tensor, row: int, head: int, first: int, length: int,
    HEADS: tl.constexpr, DIM: tl.constexpr, TOKENS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    token, column = tl.arange(0, TOKENS)[:, None], tl.arange(0, max(triton.next_power_of_2(DIM), 16))[None, :]
    X += ((tl.cast(row, tl.int64) * length + first) * HEADS + head) * DIM
    return X + (token * (HEADS * DIM) + column), (token < length - first) & (column < DIM)


@triton.jit
def load_head(
    X: tl.tensor, row: int, head: int, first: int, length: int,
    HEADS: tl.constexpr, DIM: tl.constexpr, TOKENS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[TOKENS, dim] of one head, with zeros past the row's end and up to a power of two. X may come from `in_tiles`."""
    if isinstance(X, tl.tensor):
        pointers, inside = _addresses(X, row, head, first, length, HEADS, DIM, TOKENS)
        tile = tl.load(pointers, inside, 0.0)
    else:
        tile = X.load([row, head, first, 0]).reshape(TOKENS, X.block_shape[3])
    return tile


@triton.jit
def store_head(
    X: tl.tensor, row: int, head: int, first: int, length: int, HEADS: tl.constexpr, DIM: tl.constexpr, tile: tl.tensor
) -> None:
    pointers, inside = _addresses(X, row, head, first, length, HEADS, DIM, tile.shape[0])
    store(pointers, tile, inside)


@triton.jit
def scores(
    a: tl.tensor, b: tl.tensor, SCALE: tl.constexpr, SOFTCAP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """(s, unit, slope): s · unit is the score a·bᵀ in base 2, and slope the derivative of the soft cap."""
    s = dot(a, tl.trans(b))
    if SOFTCAP is None:
        unit, slope = SCALE * LOG2_E, 1.0
    else:
        s = tanh(s * (SCALE / SOFTCAP))
        unit, slope = SOFTCAP * LOG2_E, 1 - s * s
    return s, unit, slope


@triton.jit
def visible_keys(
    STARTS: tl.tensor, query: tl.tensor, length: int, window: int, KEYS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Each query's first key, then four multiples of KEYS: some query sees [begin, end), and all see [clear, edge)."""
    last = tl.minimum(query, length - 1)
    first_key = tl.maximum(tl.load(STARTS + last), last - window + 1)
    begin, end = tl.min(first_key) // KEYS * KEYS, tl.cdiv(tl.max(last) + 1, KEYS) * KEYS
    return first_key, begin, tl.cdiv(tl.max(first_key), KEYS) * KEYS, tl.min(query) // KEYS * KEYS, end


@triton.jit
def padded(length: int) -> tl.tensor:
    """The row length of the per-query statistics, which hold whole tiles so that their loads need no mask."""
    return tl.cdiv(length, LARGEST_TILE) * LARGEST_TILE
