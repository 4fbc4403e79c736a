"""Adds up what several programs have found for one row, in a fixed order."""

import triton
import triton.language as tl
from torch import Tensor

from areno.ops.backend import ceil_div
from areno.ops.device import store
from areno.ops.launch import Relaunched

COLUMNS = 1024


@Relaunched
@triton.jit
def _sum(PARTS: tl.tensor, Y: tl.tensor, COUNT: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((COLUMNS,), tl.float32)
    for part in tl.static_range(COUNT):
        total += tl.load(PARTS + (row * COUNT + part) * WIDTH + column, column < WIDTH).to(tl.float32)
    store(Y + row * WIDTH + column, total, column < WIDTH)


def sum_parts(parts: Tensor, count: int, y: Tensor) -> None:
    """Fills y [rows, width] from [rows, count, width]."""
    _sum[len(y), ceil_div(y.shape[1], COLUMNS)](parts, y, count, y.shape[1], COLUMNS)
