"""The steps that the convolution's kernels share. A window is a tuple of the latest inputs, with the newest last."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from areno.ops.device import sigmoid


@triton.jit
def parameters(
    weight: tl.tensor, bias: tl.tensor, channel: tl.tensor, CHANNELS: tl.constexpr, WIDTH: tl.constexpr
) -> tuple[tl.tuple, tl.tensor]:
    taps: tl.tuple = ()
    for k in tl.static_range(WIDTH):
        taps += (tl.load(weight + channel * WIDTH + k, channel < CHANNELS, 0.0).to(tl.float32),)
    return taps, 0.0 if bias is None else tl.load(bias + channel, channel < CHANNELS, 0.0).to(tl.float32)


@triton.jit
def slide(window: tl.tuple, newest: tl.tensor, starts: tl.tensor) -> tl.tuple:
    """The window one token on. A new document finds it empty."""
    slid: tl.tuple = ()
    for k in tl.static_range(1, len(window)):
        slid += (tl.where(starts, 0.0, window[k]),)
    return slid + (newest,)  # noqa: RUF005 (Triton has no starred expressions)


@triton.jit
def output(window: tl.tuple, taps: tl.tuple, offset: tl.tensor, SILU: tl.constexpr) -> tl.tensor:
    for k in tl.static_range(len(window)):
        offset += taps[k] * window[k]
    return offset * sigmoid(offset) if SILU else offset


@triton.jit
def before_activation(
    dy: tl.tensor, window: tl.tuple, taps: tl.tuple, offset: tl.tensor, SILU: tl.constexpr
) -> tl.tensor:
    """The gradient of the sum, which it finds again."""
    if SILU:
        total = output(window, taps, offset, False)
        gate = sigmoid(total)
        dy *= gate * (1 + total * (1 - gate))
    return dy


@triton.jit
def add_products(sums: tl.tuple, factors: tl.tuple, x: tl.tensor, age: tl.tensor) -> tl.tuple:
    """sums + factors · x, at the newest place of the window and the `age` places before it."""
    grown: tl.tuple = ()
    for k in tl.static_range(len(sums)):
        grown += (tl.where(age >= len(sums) - 1 - k, sums[k] + factors[k] * x, sums[k]),)
    return grown


@triton.jit
def passed_back(pending: tl.tuple, taps: tl.tuple, d_total: tl.tensor, age: tl.tensor) -> tl.tuple:
    """The gradients of a window's inputs, one token on. The oldest is then complete."""
    return add_products(slide(pending, tl.zeros(d_total.shape, tl.float32), False), taps, d_total, age)


@triton.jit
def store_sums(
    sums: tl.tensor, d_taps: tl.tuple, d_offset: tl.tensor, channel: tl.tensor, CHANNELS: tl.constexpr
) -> None:
    """This program's part of the parameters' gradients."""
    sums += tl.program_id(0).to(tl.int64) * (len(d_taps) + 1) * CHANNELS + channel
    for k in tl.static_range(len(d_taps)):
        tl.store(sums + k * CHANNELS, tl.sum(d_taps[k], 0, keep_dims=True), channel < CHANNELS)
    tl.store(sums + len(d_taps) * CHANNELS, tl.sum(d_offset, 0, keep_dims=True), channel < CHANNELS)


def room_for_sums(weight: Tensor, programs: int) -> Tensor:
    return weight.new_empty(programs, weight.shape[1] + 1, len(weight), dtype=torch.float32)


def parameter_gradients(sums: Tensor | None, bias: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    """Those of the weight and the bias, if there are sums."""
    if sums is None:
        return None, None
    sums = sums.sum(0)
    return sums[:-1].T, None if bias is None else sums[-1]
