"""y_t = silu(bias + Σ_k weight[:, k] x_(t - WIDTH + 1 + k)), with x [batch, length, channels].

A sequence is cut into runs of tokens. A program takes a few runs and a block of channels, and walks the runs side by
side with the last WIDTH inputs in registers, so that every input is read once but for the few before each run. The
backward pass walks the same way: it finds the sum under the activation again, and finishes dx WIDTH - 1 tokens late.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from areno.ops.backend import ceil_div, dense, rows_of
from areno.ops.convolution import windows
from areno.ops.device import store, zeros
from areno.ops.launch import Relaunched

SIZES = {"RUN": 32, "RUNS": 4, "BLOCK": 256, "STAGES": 4}


@triton.jit
def _place(length: int, RUN: tl.constexpr, RUNS: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The sequence's first row, each run's first token [RUNS, 1], and the channels [1, BLOCK]."""
    blocks = tl.cdiv(length, RUN * RUNS)
    first = (tl.program_id(0) % blocks * RUNS + tl.arange(0, RUNS)[:, None]) * RUN
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    return (tl.program_id(0) // blocks).to(tl.int64) * length, first, channel


@triton.jit
def _starts_document(seq_idx: tl.tensor, origin: tl.tensor, token: tl.tensor, length: int) -> tl.tensor:
    starts = token == 0
    if seq_idx is not None:
        follows = (token > 0) & (token < length)
        starts = tl.load(seq_idx + origin + token, follows, 0) != tl.load(seq_idx + origin + token - 1, follows, 0)
    return starts


@Relaunched
@triton.jit(do_not_specialize=["length"])
def _convolution_kernel(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, seq_idx: tl.tensor, y: tl.tensor, length: int,
    CHANNELS: tl.constexpr, WIDTH: tl.constexpr, X_STRIDE: tl.constexpr, SILU: tl.constexpr,
    RUN: tl.constexpr, RUNS: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    origin, first, channel = _place(length, RUN, RUNS, BLOCK)
    taps, offset = windows.parameters(weight, bias, channel, CHANNELS, WIDTH)
    window = zeros(WIDTH, RUNS, BLOCK)
    for step in tl.range(1 - WIDTH, RUN, num_stages=STAGES):
        token = first + step
        inside = (token >= 0) & (token < length) & (channel < CHANNELS)
        newest = tl.load(x + (origin + token) * X_STRIDE + channel, inside, 0.0).to(tl.float32)
        window = windows.slide(window, newest, _starts_document(seq_idx, origin, token, length))
        total = windows.output(window, taps, offset, SILU)
        store(y + (origin + token) * CHANNELS + channel, total, inside & (step >= 0))


@Relaunched
@triton.jit(do_not_specialize=["length"])
def _convolution_backward_kernel(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, seq_idx: tl.tensor,
    dy: tl.tensor, dx: tl.tensor, sums: tl.tensor, length: int,
    CHANNELS: tl.constexpr, WIDTH: tl.constexpr,
    X_STRIDE: tl.constexpr, DY_STRIDE: tl.constexpr, DX_STRIDE: tl.constexpr, SILU: tl.constexpr,
    RUN: tl.constexpr, RUNS: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    origin, first, channel = _place(length, RUN, RUNS, BLOCK)
    taps, offset = windows.parameters(weight, bias, channel, CHANNELS, WIDTH)
    window, pending, d_taps = zeros(WIDTH, RUNS, BLOCK), zeros(WIDTH, RUNS, BLOCK), zeros(WIDTH, RUNS, BLOCK)
    d_offset = tl.zeros((RUNS, BLOCK), tl.float32)
    age = tl.full((RUNS, 1), WIDTH, tl.int32)  # tokens since the document began, or enough of them
    for step in tl.range(1 - WIDTH, RUN + WIDTH - 1, num_stages=STAGES):
        token = first + step
        inside = (token >= 0) & (token < length) & (channel < CHANNELS)
        newest = tl.load(x + (origin + token) * X_STRIDE + channel, inside, 0.0).to(tl.float32)
        d_total = tl.load(dy + (origin + token) * DY_STRIDE + channel, inside & (step >= 0), 0.0).to(tl.float32)
        starts = _starts_document(seq_idx, origin, token, length)
        window = windows.slide(window, newest, starts)
        age = tl.where(starts, 0, age + 1)
        d_total = windows.before_activation(d_total, window, taps, offset, SILU)

        pending = windows.passed_back(pending, taps, d_total, age)
        done = token - (WIDTH - 1)
        finished = (done >= first) & (done < length) & (channel < CHANNELS)
        store(dx + (origin + done) * DX_STRIDE + channel, pending[0], finished)

        if sums is not None:
            own = tl.where(step < RUN, d_total, 0.0)
            d_offset += own
            d_taps = windows.add_products(d_taps, window, own, WIDTH)

    if sums is not None:
        windows.store_sums(sums, d_taps, d_offset, channel, CHANNELS)


def _grid(x: Tensor) -> tuple[int, int]:
    batch, length, channels = x.shape
    return batch * ceil_div(length, SIZES["RUN"] * SIZES["RUNS"]), ceil_div(channels, SIZES["BLOCK"])


def forward(x: Tensor, weight: Tensor, bias: Tensor | None, seq_idx: Tensor | None, silu: bool) -> Tensor:
    y, rows = x.new_empty(x.shape), rows_of(x)
    _convolution_kernel[_grid(x)](
        rows, weight, bias, seq_idx, y, x.shape[1], *weight.shape, rows.stride(0), silu, **SIZES
    )
    return y


def backward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    seq_idx: Tensor | None,
    silu: bool,
    dy: Tensor,
    dx: Tensor,
    trained: bool,
) -> tuple[Tensor | None, Tensor | None]:
    """Fills dx, which may be a slice. Returns the gradients of the weight and the bias, if they are `trained`."""
    grid, rows, dy = _grid(x), rows_of(x), rows_of(dy)
    sums = windows.room_for_sums(weight, grid[0]) if trained else None
    _convolution_backward_kernel[grid](
        rows, weight, bias, seq_idx, dy, dx, sums, x.shape[1],
        *weight.shape, rows.stride(0), dy.stride(0), dx.stride(1), silu, **SIZES,
    )  # fmt: skip
    return windows.parameter_gradients(sums, bias)


class CausalConvolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, seq_idx: Tensor | None, silu: bool) -> Tensor:
        weight, bias, seq_idx = map(dense, (weight, bias, seq_idx))
        ctx.save_for_backward(x, weight, bias, seq_idx)
        ctx.silu = silu
        return forward(x, weight, bias, seq_idx, silu)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, bias, seq_idx), dx = ctx.saved_tensors, dy.new_empty(dy.shape)
        return dx, *backward(x, weight, bias, seq_idx, ctx.silu, dy, dx, any(ctx.needs_input_grad[1:])), None, None
