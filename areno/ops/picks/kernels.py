"""y[i] = Σ x[j] over a linked list of tokens j. Forwards a list has one token, and backwards all the copies of one.

A program takes a few lists and a block of channels.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from areno.ops.backend import ceil_div, rows_of
from areno.ops.device import store
from areno.ops.launch import Relaunched
from areno.ops.picks import Picks

LISTS, BLOCK = 16, 256


@Relaunched
@triton.jit(do_not_specialize=["count"])
def _sum_lists(
    X: tl.tensor, FIRST: tl.tensor, FOLLOWING: tl.tensor, WRITTEN: tl.tensor, Y: tl.tensor, count: int,
    STRIDE: tl.constexpr, Y_STRIDE: tl.constexpr, WIDTH: tl.constexpr, LISTS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Where WRITTEN is given and not negative, y has a value already, to which the sum is added."""
    own = tl.program_id(0).to(tl.int64) * LISTS + tl.arange(0, LISTS)
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    Y += own[:, None] * Y_STRIDE + channel
    token, changes = tl.load(FIRST + own, own < count, -1), own < count
    total = tl.zeros((LISTS, BLOCK), tl.float32)
    if WRITTEN is not None:
        is_blank = tl.load(WRITTEN + own, changes, 0) < 0
        changes = is_blank | (token >= 0)
        total = tl.load(Y, (changes & ~is_blank)[:, None] & (channel < WIDTH), 0.0).to(tl.float32)
    while tl.max(token) >= 0:
        row = token.to(tl.int64)[:, None]
        total += tl.load(X + row * STRIDE + channel, (row >= 0) & (channel < WIDTH), 0.0).to(tl.float32)
        token = tl.full((LISTS,), -1, tl.int32) if FOLLOWING is None else tl.load(FOLLOWING + token, token >= 0, -1)
    store(Y, total, changes[:, None] & (channel < WIDTH))


def _launch(x: Tensor, first: Tensor, following: Tensor | None, written: Tensor | None, y: Tensor) -> None:
    x, grid = rows_of(x), (ceil_div(len(first), LISTS), ceil_div(x.shape[2], BLOCK))
    _sum_lists[grid](x, first, following, written, y, len(first), x.stride(0), y.stride(1), x.shape[1], LISTS, BLOCK)


def _sums(x: Tensor, first: Tensor, following: Tensor | None) -> Tensor:
    y = x.new_empty(1, len(first), x.shape[2])
    _launch(x, first, following, None, y)
    return y


def add_copies(dy: Tensor, picks: Picks, dx: Tensor, written: Picks) -> None:
    """Adds the gradient of `pick` to dx, which may be a slice. It counts as 0 where `written` has no source."""
    _launch(dy, picks.first, picks.following, written.sources, dx)


class Pick(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, picks: tuple[Tensor, Tensor, Tensor]) -> Tensor:
        sources, *ctx.copies = picks
        return _sums(x, sources, None)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        return _sums(dy, *ctx.copies), None
