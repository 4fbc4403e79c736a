"""Sorts the tokens' choices by expert. A *row* is one choice, at its sorted place.

An expert's rows are cut into tiles. How many there are is known only on the device, so they get slots by a bound:
those of expert e start at slot `first row // tile + e`. A slot that is left over holds no rows.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from areno.ops.launch import Relaunched

CHOICES = 4096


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
