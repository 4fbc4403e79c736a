"""Casts, scales and stacks the adapters of siblings in one launch, and takes their gradients apart in another.

Each A is [RANK, width] and each B [its own height, RANK]. A program takes a few columns of every A, and as many rows
of every B.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from areno.ops.backend import ceil_div, power_of_two
from areno.ops.device import store
from areno.ops.launch import Relaunched


@triton.jit
def _move(part: tl.tensor, whole: tl.tensor, inside: tl.tensor, scale: float, BACKWARD: tl.constexpr) -> None:
    if BACKWARD:
        store(part, tl.load(whole, inside).to(tl.float32) * scale, inside)
    else:
        store(whole, tl.load(part, inside).to(tl.float32) * scale, inside)


@Relaunched
@triton.jit
def _stack(
    A_PARTS: tl.tuple, B_PARTS: tl.tuple, A: tl.tensor, B: tl.tensor, heights: tl.tuple, scales: tl.tuple,
    width: int,
    RANK: tl.constexpr, BLOCK: tl.constexpr, BACKWARD: tl.constexpr,
) -> None:  # fmt: skip
    COUNT: tl.constexpr = len(A_PARTS)
    line = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    r = tl.arange(0, triton.next_power_of_2(RANK))[None, :]
    for i in tl.static_range(COUNT):
        _move(
            A_PARTS[i] + r * width + line, A + (i * RANK + r) * width + line, (line < width) & (r < RANK), 1.0, BACKWARD
        )
        inside = (line < heights[i]) & (r < RANK)
        for j in tl.static_range(COUNT):
            block = B + (line * COUNT + j) * RANK + r
            if i == j:
                _move(B_PARTS[i] + line * RANK + r, block, inside, scales[i], BACKWARD)
            elif not BACKWARD:
                tl.store(block, 0.0, inside)
        B += heights[i] * (COUNT * RANK)


def _launch(parts: list[Tensor], a: Tensor, b: Tensor, scales: tuple[float, ...], backward: bool) -> None:
    a_parts, b_parts = tuple(parts[: len(scales)]), tuple(parts[len(scales) :])
    (rank, width), heights = a_parts[0].shape, tuple(len(part) for part in b_parts)
    block = max(1024 // power_of_two(rank), 1)
    grid = (ceil_div(max(width, *heights), block),)
    _stack[grid](a_parts, b_parts, a, b, heights, scales, width, rank, block, backward)


class StackAdapters(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, scales: tuple[float, ...], *parts: Tensor) -> tuple[Tensor, Tensor]:
        """`parts` are all the A matrices, then all the B matrices."""
        count, (rank, width) = len(scales), parts[0].shape
        a = parts[0].new_empty(count * rank, width, dtype=dtype)
        b = a.new_empty(sum(len(part) for part in parts[count:]), count * rank)
        _launch([part.contiguous() for part in parts], a, b, scales, backward=False)
        ctx.scales, ctx.forms = scales, [(part.shape, part.dtype) for part in parts]
        return a, b

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, da: Tensor, db: Tensor) -> tuple[Tensor | None, ...]:
        gradients = [da.new_empty(shape, dtype=dtype) for shape, dtype in ctx.forms]
        _launch(gradients, da.contiguous(), db.contiguous(), ctx.scales, backward=True)
        return None, None, *gradients
