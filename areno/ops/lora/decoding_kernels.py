"""y = x Wᵀ + scale · (x aᵀ) bᵀ + bias for the few rows of a decoding step, which wait for the weights and for launches.

A program takes a tile of one sibling's outputs. As it walks along the inputs it also finds x aᵀ, from the very factors
that train, so an adapter costs no launch. Where the outputs are too few to fill the card, programs share the walk.
Their results are linear in x, and a second kernel adds them up.

x must stay the left operand of both products. With a and W there, Triton 3.6 gives wrong sums on Hopper.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from areno.ops.backend import MULTIPROCESSORS, ceil_div, dense, has_large_shared_memory, power_of_two
from areno.ops.device import below, both, dot, narrow, store
from areno.ops.launch import Relaunched
from areno.ops.lora.adapters import Adapter
from areno.ops.sums import sum_parts

MOST_PARTS = 8


class Tile(NamedTuple):
    columns: int
    depth: int
    warps: int
    stages: int
    rows: int = 64


WIDE, LARGE, SMALL, FLOAT32 = Tile(128, 64, 4, 4), Tile(64, 128, 4, 5), Tile(64, 64, 4, 3), Tile(32, 32, 4, 2, 32)
DEEP, DEEP_WEIGHTS = Tile(128, 128, 4, 4), 2**24
"""For more than so many weights, as long as each program gets a multiprocessor to itself."""


def _tile(x: Tensor, outputs: int, rank: int) -> Tile:
    if x.element_size() > 2:
        return FLOAT32
    if not has_large_shared_memory(x):
        return SMALL
    if rank <= 16 and outputs <= MULTIPROCESSORS * DEEP.columns and outputs * x.shape[1] > DEEP_WEIGHTS:
        return DEEP
    if outputs > MULTIPROCESSORS * LARGE.columns:
        return WIDE
    return LARGE if rank <= 16 else LARGE._replace(stages=3)  # or the factor's tiles would not fit


@Relaunched
@triton.jit(do_not_specialize=["rows"])
def _product(
    X: tl.tensor, WEIGHTS: tl.tuple, A_PARTS: tl.tuple, B_PARTS: tl.tuple, BIAS: tl.tensor, OUT: tl.tensor,
    rows: int, x_stride: int, span: int, SCALES: tl.constexpr, STARTS: tl.constexpr,
    INPUTS: tl.constexpr, RANK: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """Sibling i has the outputs from STARTS[i] to STARTS[i + 1]. OUT is [rows, parts, outputs]."""
    tile, part, row = tl.program_id(0), tl.program_id(1), tl.program_id(2) * ROWS + tl.arange(0, ROWS)[:, None]
    W, A, B, scale, start, height, left = WEIGHTS[0], A_PARTS[0], B_PARTS[0], SCALES[0], 0, STARTS[1], tile * COLUMNS
    for i in tl.static_range(1, len(WEIGHTS)):
        tile -= (STARTS[i] - STARTS[i - 1] + COLUMNS - 1) // COLUMNS
        if tile >= 0:
            W, A, B, scale = WEIGHTS[i], A_PARTS[i], B_PARTS[i], SCALES[i]
            start, height, left = STARTS[i], STARTS[i + 1] - STARTS[i], tile * COLUMNS

    # Lines past an end repeat the last one, so that the walk needs no mask for them.
    column, r = left + tl.arange(0, COLUMNS), tl.arange(0, max(triton.next_power_of_2(RANK), 16))
    X += tl.minimum(row, rows - 1).to(tl.int64) * x_stride
    W += tl.minimum(column, height - 1)[:, None].to(tl.int64) * INPUTS
    A += tl.minimum(r, RANK - 1)[:, None] * INPUTS
    b = tl.load(B + column[:, None] * RANK + r[None, :], (column < height)[:, None] & (r < RANK)[None, :], 0.0)
    y, t = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, r.shape[0]), tl.float32)
    begin, end = part * span, tl.minimum((part + 1) * span, INPUTS)
    tl.assume(begin < end)  # ptxas serialises the products of a loop that may not run
    for at in range(begin, end, DEPTH):
        input = at + tl.arange(0, DEPTH)[None, :]
        inside = below(input, INPUTS, DEPTH)
        x = tl.load(X + input, inside, 0.0)
        t = dot(x, tl.trans(narrow(tl.load(A + input, inside, 0.0), x.dtype)), t)
        y = dot(x, tl.trans(tl.load(W + input, inside, 0.0, eviction_policy="evict_first")), y)
    y = dot(narrow(t, X.dtype.element_ty), tl.trans(narrow(b.to(tl.float32) * scale, X.dtype.element_ty)), y)
    if BIAS is not None:
        y += tl.load(BIAS + start + column, both(column < height, part == 0), 0.0).to(tl.float32)[None, :]
    OUT += (row.to(tl.int64) * tl.num_programs(1) + part) * STARTS[len(WEIGHTS)] + start
    store(OUT + column[None, :], y, (row < rows) & (column < height)[None, :])


def decoding_product(x: Tensor, weights: Sequence[Tensor], adapters: Sequence[Adapter], bias: Tensor | None) -> Tensor:
    """[rows, inputs] to [rows, outputs]. Each weight has an adapter, and these are alike in rank and dtype."""
    (rows, inputs), (a_parts, b_parts, scales) = x.shape, zip(*adapters, strict=True)
    tile = _tile(x, sum(map(len, weights)), len(a_parts[0]))
    starts, height = (0, *accumulate(map(len, weights))), min(max(power_of_two(rows), 16), tile.rows)
    across = sum(ceil_div(len(weight), tile.columns) for weight in weights)
    span = tile.depth * ceil_div(inputs, tile.depth * min(max(MULTIPROCESSORS // across, 1), MOST_PARTS))
    parts, y = ceil_div(inputs, span), x.new_empty(rows, starts[-1])
    out = y if parts == 1 else y.new_empty(rows, parts, starts[-1], dtype=torch.float32)
    _product[across, parts, ceil_div(rows, height)](
        x, *(tuple(map(dense, matrices)) for matrices in (weights, a_parts, b_parts)), dense(bias), out,
        rows, x.stride(0), span, scales, starts, inputs, len(a_parts[0]), height, tile.columns, tile.depth,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    if parts > 1:
        sum_parts(out, parts, y)
    return y
