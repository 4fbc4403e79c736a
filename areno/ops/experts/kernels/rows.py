"""Sorts the tokens' choices by expert, and sums each token's results. A *row* is one choice, at its sorted place.

An expert's rows are cut into tiles. How many there are is known only on the device, so they get slots by a bound:
those of expert e start at slot `first row // tile + e`. A slot that is left over holds no rows.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from areno.ops.backend import ceil_div
from areno.ops.device import store
from areno.ops.launch import Relaunched

CHOICES, COLUMNS = 4096, 1024


class Rows(NamedTuple):
    order: Tensor
    """[tokens · k]: each row's place in the flattened choices."""
    spans: Tensor
    """[experts, 2]: each expert's first row, and the end of its rows."""
    slots: Tensor
    """[slots, 3]: each tile's expert, its first row, and the end of that expert's rows."""
    tile: int
    k: int


@Relaunched
@triton.jit(do_not_specialize=["count"])
def _sort(
    CHOSEN: tl.tensor, ORDER: tl.tensor, SPANS: tl.tensor, SLOTS: tl.tensor, count: int,
    TILE: tl.constexpr, CHOICES: tl.constexpr,
) -> None:  # fmt: skip
    """A program reads all choices twice: to count those of the experts before its own, and to list its own."""
    expert, lane = tl.program_id(0), tl.arange(0, CHOICES)
    earlier = tl.zeros((CHOICES,), tl.int32)
    for at in range(0, count, CHOICES):
        earlier += (tl.load(CHOSEN + at + lane, at + lane < count, expert) < expert).to(tl.int32)
    start = tl.sum(earlier)
    end = start
    for at in range(0, count, CHOICES):
        own = (tl.load(CHOSEN + at + lane, at + lane < count, -1) == expert).to(tl.int32)
        tl.store(ORDER + end + tl.cumsum(own, 0) - 1, at + lane, own == 1)
        end += tl.sum(own)
    tl.store(SPANS + 2 * expert, start)
    tl.store(SPANS + 2 * expert + 1, end)
    for tile in range(end // TILE - start // TILE + 1):
        slot = SLOTS + 3 * (start // TILE + expert + tile)
        tl.store(slot, expert)
        tl.store(slot + 1, start + tile * TILE)
        tl.store(slot + 2, end)


def sort_rows(chosen: Tensor, experts: int, tile: int) -> Rows:
    count = chosen.numel()
    order, spans = chosen.new_empty(count, dtype=torch.int32), chosen.new_empty(experts, 2, dtype=torch.int32)
    slots = order.new_zeros(count // tile + experts, 3)
    _sort[(experts,)](chosen.contiguous(), order, spans, slots, count, tile, CHOICES, num_warps=16)
    return Rows(order, spans, slots, tile, chosen.shape[1])


@Relaunched
@triton.jit
def _sum(PARTS: tl.tensor, Y: tl.tensor, K: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr) -> None:
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((COLUMNS,), tl.float32)
    for choice in tl.static_range(K):
        total += tl.load(PARTS + (token * K + choice) * WIDTH + column, column < WIDTH).to(tl.float32)
    store(Y + token * WIDTH + column, total, column < WIDTH)


def sum_choices(parts: Tensor, k: int, y: Tensor) -> None:
    """Fills y [tokens, width] from [tokens · k, width], which is in the order of the choices."""
    _sum[len(y), ceil_div(y.shape[1], COLUMNS)](parts, y, k, y.shape[1], COLUMNS)
