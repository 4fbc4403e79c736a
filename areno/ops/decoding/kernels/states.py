"""One token of the convolution, and of a scan. Each reads its state once and writes it once, in place.

The formula of both scans is that of `reference.scan_step`. The rows of a state [values, keys] do not mix, so a program
takes some of them. A longer pass takes the training kernels, and `_move` hands them the states.
"""

import triton
import triton.language as tl
from torch import Tensor

from areno.ops.activation.formulas import value_and_slope
from areno.ops.backend import ceil_div, dense, power_of_two, rows_of
from areno.ops.decoding.cache import Buffer, Continuation
from areno.ops.decoding.kernels.places import memory_of, progress
from areno.ops.decoding.reference import Decay
from areno.ops.device import both, exp, sigmoid, store
from areno.ops.launch import Relaunched

CHANNELS = tl.constexpr(512)
STATE_TILE = 4096


@Relaunched
@triton.jit
def _convolve(
    X: tl.tensor, WEIGHT: tl.tensor, BIAS: tl.tensor, HISTORY: tl.tensor, PLACES: tl.tensor, OUT: tl.tensor,
    x_stride: int, WIDTH: tl.constexpr, TAPS: tl.constexpr, SILU: tl.constexpr,
) -> None:  # fmt: skip
    """A slot's history is [TAPS - 1, WIDTH], the oldest input first."""
    row, channel = tl.program_id(0).to(tl.int64), tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    slot, past, new = progress(PLACES, row)
    inside = channel < WIDTH
    history = memory_of(HISTORY, X.dtype.element_ty) + slot * ((TAPS - 1) * WIDTH) + channel
    inputs: tl.tuple = ()
    for tap in tl.static_range(TAPS - 1):
        inputs += (tl.load(history + tap * WIDTH, both(inside, (new > 0) & (past > 0)), 0.0),)
    inputs += (tl.load(X + row * x_stride + channel, inside, 0.0),)

    y = tl.zeros((CHANNELS,), tl.float32) if BIAS is None else tl.load(BIAS + channel, inside, 0.0).to(tl.float32)
    for tap in tl.static_range(TAPS):
        y += inputs[tap].to(tl.float32) * tl.load(WEIGHT + channel * TAPS + tap, inside, 0.0).to(tl.float32)
    store(OUT + row * WIDTH + channel, y * sigmoid(y) if SILU else y, inside)
    tl.debug_barrier()  # the thread that stores a channel need not be the one that loaded it
    for tap in tl.static_range(TAPS - 1):
        tl.store(history + tap * WIDTH, inputs[tap + 1], both(inside, new > 0))


@triton.jit
def _of_head(X: tl.tensor, head: tl.tensor) -> tl.tensor:
    return tl.load(X + head).to(tl.float32)


@Relaunched
@triton.jit
def _scan(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, A: tl.tensor, B: tl.tensor, D: tl.tensor, A_LOG: tl.tensor,
    BIAS: tl.tensor, STATES: tl.tensor, PLACES: tl.tensor, OUT: tl.tensor,
    q_stride: int, k_stride: int, v_stride: int, a_stride: int, b_stride: int, LOW: tl.constexpr, HIGH: tl.constexpr,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, VALUES: tl.constexpr,
) -> None:  # fmt: skip
    row, head = (tl.program_id(0) // HEADS).to(tl.int64), tl.program_id(0) % HEADS
    slot, past, new = progress(PLACES, row)
    value = tl.program_id(1) * VALUES + tl.arange(0, VALUES)[:, None]
    key = tl.arange(0, triton.next_power_of_2(DK))[None, :]
    q = tl.load(Q + row * q_stride + head // GROUP * DK + key, key < DK, 0.0).to(tl.float32)
    k = tl.load(K + row * k_stride + head // GROUP * DK + key, key < DK, 0.0).to(tl.float32)
    v = tl.load(V + row * v_stride + head * DV + value, value < DV, 0.0).to(tl.float32)
    step, _ = value_and_slope(_of_head(A + row * a_stride, head) + _of_head(BIAS, head), "softplus")
    step = tl.minimum(tl.maximum(step, LOW), HIGH)

    own, inside = memory_of(STATES, tl.float32) + (slot * HEADS + head) * (DV * DK), (value < DV) & (key < DK)
    state = tl.load(own + value * DK + key, both(inside, (new > 0) & (past > 0)), 0.0)
    state *= exp(-exp(_of_head(A_LOG, head)) * step)
    if B is None:
        written = step * v
    else:
        q, k = q * tl.rsqrt((tl.sum(q * q) + 1e-6) * DK), k * tl.rsqrt(tl.sum(k * k) + 1e-6)
        written = sigmoid(_of_head(B + row * b_stride, head)) * (v - tl.sum(state * k, 1, keep_dims=True))
    state += written * k
    out = tl.sum(state * q, 1, keep_dims=True)
    if D is not None:
        out += _of_head(D, head) * v
    store(OUT + (row * HEADS + head) * DV + value, out, value < DV)
    tl.debug_barrier()  # in a small tile, several threads load each number
    tl.store(own + value * DK + key, state, both(inside, new > 0))


@Relaunched
@triton.jit
def _move(
    OWN: tl.tensor, STATES: tl.tensor, PLACES: tl.tensor, SIZE: tl.constexpr, TILE: tl.constexpr, KEEPS: tl.constexpr
) -> None:
    row, at = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    slot, past, new = progress(PLACES, row)
    own, kept = OWN + row * SIZE + at, memory_of(STATES, OWN.dtype.element_ty) + slot * SIZE + at
    if KEEPS:
        tl.store(kept, tl.load(own, at < SIZE), both(at < SIZE, new > 0))
    else:
        tl.store(own, tl.load(kept, both(at < SIZE, past > 0), 0.0), at < SIZE)


def move_states(own: Tensor, states: Buffer, places: Tensor, *, keeps: bool) -> Tensor:
    """From `own` [rows, ...] to the rows' slots if it `keeps`, and else the other way. Gives `own`."""
    size = own.shape[1:].numel()
    _move[(len(own), ceil_div(size, STATE_TILE))](own, states.address, places, size, STATE_TILE, keeps)
    return own


def convolution_step(
    x: Tensor, weight: Tensor, bias: Tensor | None, history: Buffer, continuation: Continuation, silu: bool
) -> Tensor:
    out, x = x.new_empty(x.shape), rows_of(x)
    _convolve[(len(x), ceil_div(len(weight), CHANNELS.value))](
        x, weight.contiguous(), dense(bias), history.address, continuation.places, out, x.stride(0), *weight.shape, silu
    )
    return out


def scan_step(
    q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor | None, D: Tensor | None, decay: Decay, states: Buffer,
    continuation: Continuation,
) -> Tensor:  # fmt: skip
    (rows, _, heads, dv), (key_heads, dk), out = v.shape, k.shape[2:], v.new_empty(v.shape)
    inputs = [x if x is None else rows_of(x.flatten(2)) for x in (q, k, v, a, b)]
    strides = [0 if x is None else x.stride(0) for x in inputs]
    values = min(max(STATE_TILE // power_of_two(dk), 1), power_of_two(dv))
    _scan[(rows * heads, ceil_div(dv, values))](
        *inputs, D, decay.A_log, decay.bias, states.address, continuation.places, out,
        *strides, *map(float, decay.limit), heads, heads // key_heads, dk, dv, values,
    )  # fmt: skip
    return out
