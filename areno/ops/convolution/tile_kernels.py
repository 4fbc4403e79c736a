"""The convolution of kernels.py in a row of trees. It reads each token where it lies, and writes to its slot.

A program walks a few tiles side by side, each from a window that its leads have filled. So a token's gradient has a
part from its own tile, which goes straight to dx, and one from each tile that it leads up to, which is added later.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from areno.ops.backend import ceil_div, dense, rows_of
from areno.ops.branches import Tiles
from areno.ops.convolution import windows
from areno.ops.device import both, store, zeros
from areno.ops.launch import Relaunched
from areno.ops.picks.kernels import add_copies

SIZES = {"TILES": 4, "BLOCK": 256, "STAGES": 6}


@triton.jit
def _enter(
    x: tl.tensor, SPREAD: tl.tensor, LEADS: tl.tensor, count: int, CHANNELS: tl.constexpr, WIDTH: tl.constexpr,
    X_STRIDE: tl.constexpr, SIZE: tl.constexpr, REACH: tl.constexpr, TILES: tl.constexpr, BLOCK: tl.constexpr,
) -> tuple[Any, ...]:  # fmt: skip
    """The tiles [TILES, 1], the channels [1, BLOCK], which of both exist, and each tile's tokens and first window."""
    tile = (tl.program_id(0) * TILES + tl.arange(0, TILES)[:, None]).to(tl.int64)
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    first = tl.load(SPREAD + tile * SIZE, tile < count, -1).to(tl.int64)
    sources = tl.load(SPREAD + tile * SIZE + tl.arange(0, SIZE)[None, :], tile < count, -1)
    tokens = tl.sum((sources >= 0).to(tl.int32), 1, keep_dims=True)
    window = zeros(WIDTH, TILES, BLOCK)
    for place in tl.static_range(max(REACH - WIDTH + 1, 0), REACH):
        lead = tl.load(LEADS + tile * REACH + place, tile < count, -1).to(tl.int64)
        newest = tl.load(x + lead * X_STRIDE + channel, (lead >= 0) & (channel < CHANNELS), 0.0)
        window = windows.slide(window, newest.to(tl.float32), False)
    return tile, channel, (tile < count) & (channel < CHANNELS), first, tokens, window


@Relaunched
@triton.jit(do_not_specialize=["count"])
def _convolve_tiles(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, SPREAD: tl.tensor, LEADS: tl.tensor, y: tl.tensor, count: int,
    CHANNELS: tl.constexpr, WIDTH: tl.constexpr, X_STRIDE: tl.constexpr, SIZE: tl.constexpr, REACH: tl.constexpr,
    SILU: tl.constexpr, TILES: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    tile, channel, inside, first, tokens, window = _enter(
        x, SPREAD, LEADS, count, CHANNELS, WIDTH, X_STRIDE, SIZE, REACH, TILES, BLOCK
    )
    taps, offset = windows.parameters(weight, bias, channel, CHANNELS, WIDTH)
    x += first * X_STRIDE + channel
    y += tile * (SIZE * CHANNELS) + channel
    for step in tl.range(0, SIZE, num_stages=STAGES):
        newest = tl.load(x + step * X_STRIDE, inside & (step < tokens), 0.0)
        # An empty tile's window is empty anyway. But Triton prefetches nothing in a loop that only hands a value on.
        window = windows.slide(window, newest.to(tl.float32), tokens == 0)
        store(y + step * CHANNELS, windows.output(window, taps, offset, SILU), inside)


@Relaunched
@triton.jit(do_not_specialize=["count"])
def _convolve_tiles_backward(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, SPREAD: tl.tensor, LEADS: tl.tensor,
    dy: tl.tensor, dx: tl.tensor, d_leads: tl.tensor, sums: tl.tensor, count: int,
    CHANNELS: tl.constexpr, WIDTH: tl.constexpr, X_STRIDE: tl.constexpr, DY_STRIDE: tl.constexpr,
    DX_STRIDE: tl.constexpr, SIZE: tl.constexpr, REACH: tl.constexpr,
    SILU: tl.constexpr, TILES: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    tile, channel, inside, first, tokens, window = _enter(
        x, SPREAD, LEADS, count, CHANNELS, WIDTH, X_STRIDE, SIZE, REACH, TILES, BLOCK
    )
    taps, offset = windows.parameters(weight, bias, channel, CHANNELS, WIDTH)
    pending, d_taps = zeros(WIDTH, TILES, BLOCK), zeros(WIDTH, TILES, BLOCK)
    d_offset = tl.zeros((TILES, BLOCK), tl.float32)
    x += first * X_STRIDE + channel
    dx += first * DX_STRIDE + channel
    dy += tile * (SIZE * DY_STRIDE) + channel
    d_leads += (tile + 1) * (REACH * CHANNELS) + channel
    for step in tl.range(0, SIZE + WIDTH - 1, num_stages=STAGES):
        newest = tl.load(x + step * X_STRIDE, inside & (step < tokens), 0.0)
        upstream = tl.load(dy + step * DY_STRIDE, both(inside, step < SIZE), 0.0)
        window = windows.slide(window, newest.to(tl.float32), tokens == 0)
        d_total = windows.before_activation(upstream.to(tl.float32), window, taps, offset, SILU)

        pending, done = windows.passed_back(pending, taps, d_total, WIDTH), step - (WIDTH - 1)
        store(dx + done * DX_STRIDE, pending[0], both(inside & (done < tokens), done >= 0))
        store(d_leads + done * CHANNELS, pending[0], both(inside, (done < 0) & (done >= -REACH)))
        if sums is not None:
            d_offset += d_total
            d_taps = windows.add_products(d_taps, window, d_total, WIDTH)

    if sums is not None:
        windows.store_sums(sums, d_taps, d_offset, channel, CHANNELS)


def _grid(x: Tensor, tiles: Tiles) -> tuple[int, int]:
    return ceil_div(len(tiles.parents), SIZES["TILES"]), ceil_div(x.shape[2], SIZES["BLOCK"])


def forward(x: Tensor, weight: Tensor, bias: Tensor | None, tiles: Tiles, silu: bool) -> Tensor:
    y, rows = x.new_empty(1, len(tiles.spread.sources), x.shape[2]), rows_of(x)
    _convolve_tiles[_grid(x, tiles)](
        rows, weight, bias, tiles.spread.sources, tiles.leads.sources, y, len(tiles.parents),
        *weight.shape, rows.stride(0), tiles.size, tiles.reach, silu, **SIZES,
    )  # fmt: skip
    return y


def backward(
    x: Tensor, weight: Tensor, bias: Tensor | None, tiles: Tiles, silu: bool, dy: Tensor, dx: Tensor, trained: bool
) -> tuple[Tensor | None, Tensor | None]:
    """As in kernels.py."""
    grid, rows, dy = _grid(x, tiles), rows_of(x), rows_of(dy)
    d_leads = x.new_zeros(1, len(tiles.leads.sources), x.shape[2])  # another layer may reach further back than this
    sums = windows.room_for_sums(weight, grid[0]) if trained else None
    _convolve_tiles_backward[grid](
        rows, weight, bias, tiles.spread.sources, tiles.leads.sources, dy, dx, d_leads, sums, len(tiles.parents),
        *weight.shape, rows.stride(0), dy.stride(0), dx.stride(1), tiles.size, tiles.reach, silu, **SIZES,
    )  # fmt: skip
    add_copies(d_leads, tiles.leads, dx, written=tiles.collected)
    return windows.parameter_gradients(sums, bias)


class TileConvolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, tiles: Tiles, silu: bool) -> Tensor:
        weight, bias = map(dense, (weight, bias))
        ctx.save_for_backward(x, weight, bias)
        ctx.tiles, ctx.silu = tiles, silu
        return forward(x, weight, bias, tiles, silu)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias = ctx.saved_tensors
        dx, trained = x.new_empty(x.shape), any(ctx.needs_input_grad[1:])
        return dx, *backward(x, weight, bias, ctx.tiles, ctx.silu, dy, dx, trained), None, None
