"""m ← m + (1 − β₁)(g − m)    v ← v + (1 − β₂)(g² − v)    w ← w − lr (m̂ / (√v̂ + ε) + decay · w)

A program takes a few blocks of 256 elements, and reads and writes each value once. Without scales, the whole weight
counts as one row.
"""

import triton
import triton.language as tl
from torch import Tensor

from areno.ops.backend import ceil_div
from areno.ops.launch import Relaunched
from areno.ops.update import reference
from areno.ops.update.reference import Rule, State

BLOCKS, WARPS = 8, 4
_BLOCK, _EPSILON, _MIXERS = map(tl.constexpr, (reference.BLOCK, reference.EPSILON, reference.MIXERS))


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    for turn in tl.static_range(3):
        x *= _MIXERS[turn]
        x ^= (x >> 15) & 0x1FFFF
    return x


@triton.jit
def _bits(x: tl.tensor) -> tl.tensor:
    return tl.where(x == x, x.to(tl.int32, bitcast=True), 0x7FC00000)


@triton.jit
def _level(codes: tl.tensor, SIGNED: tl.constexpr) -> tl.tensor:
    level = codes * codes
    return level if SIGNED else level * level


@triton.jit
def _read(STORED: tl.tensor, SCALES: tl.tensor, at: tl.tuple, SIGNED: tl.constexpr) -> tl.tensor:
    place, inside, block, exists = at
    value = tl.load(STORED + place, inside, 0).to(tl.float32)
    if SCALES is not None:
        size = _level(value, SIGNED) * tl.load(SCALES + 2 * block + (0 if SIGNED else 1), exists, 0)
        value = tl.where(value < 0, -size, size)
    return value


@triton.jit
def _write(
    STORED: tl.tensor, SCALES: tl.tensor, at: tl.tuple, value: tl.tensor, noise: tl.tensor, SIGNED: tl.constexpr
) -> None:
    place, inside, block, exists = at
    if SCALES is not None:
        size, last = tl.abs(value), 127.0 if SIGNED else 255.0
        scale = tl.max(size, 1, keep_dims=True) / (127.0**2 if SIGNED else 255.0**4)
        tl.store(SCALES + 2 * block + (0 if SIGNED else 1), scale, exists)
        size /= tl.maximum(scale, 1.1754944e-38)
        below = tl.floor(tl.sqrt(size) if SIGNED else tl.sqrt(tl.sqrt(size)))
        low, high = _level(below, SIGNED), _level(below + 1, SIGNED)
        codes = tl.where((noise + 0.5) / 4096 * (high - low) < size - low, below + 1, below)
        codes = tl.minimum(tl.maximum(codes, 0.0 if SIGNED else 1.0), last)
        value = tl.where(value < 0, -codes, codes).to(tl.int32)
    elif STORED.dtype.element_ty == tl.bfloat16:
        value = ((_bits(value) + (noise << 4) + 8) >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)
    tl.store(STORED + place, value, inside)


@Relaunched
@triton.jit(do_not_specialize=["blocks", "across", "salt"])
def _update(
    WEIGHT: tl.tensor, GRADIENT: tl.tensor, REMAINDER: tl.tensor, MEAN: tl.tensor, SQUARE: tl.tensor,
    SCALES: tl.tensor, SCALARS: tl.tensor, width: int, blocks: int, across: int,
    first_rate: float, second_rate: float, decay: float, salt: int, BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    step = tl.load(SCALARS + 2).to(tl.int32)
    if step > 0:
        block = tl.program_id(0) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
        column = (block % across).to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK)[None, :]
        place, inside = (block // across).to(tl.int64) * width + column, (block < blocks) & (column < width)
        noise = _mix(place.to(tl.int32) ^ _mix(_mix(step) + salt))
        direction = tl.load(GRADIENT + place, inside, 0).to(tl.float32) * tl.load(SCALARS + 1)
        value = tl.load(WEIGHT + place, inside, 0).to(tl.float32)
        if REMAINDER is not None:
            remainder = tl.load(REMAINDER + place, inside, 0).to(tl.int32)
            value = (value.to(tl.int32, bitcast=True) + (remainder << 8)).to(tl.float32, bitcast=True)
        if MEAN is not None:
            at = place, inside, block, block < blocks
            mean, square = _read(MEAN, SCALES, at, True), _read(SQUARE, SCALES, at, False)
            mean += first_rate * (direction - mean)
            square += second_rate * (direction * direction - square)
            _write(MEAN, SCALES, at, mean, (noise >> 8) & 0xFFF, True)
            _write(SQUARE, SCALES, at, square, (noise >> 20) & 0xFFF, False)
            direction = mean / tl.load(SCALARS + 3) / (tl.sqrt(square / tl.load(SCALARS + 4)) + _EPSILON)
        value -= tl.load(SCALARS) * (direction + decay * value)
        if REMAINDER is not None:
            kept = (_bits(value) + (noise & 0xFF)) >> 8
            nearest = (kept + 128) >> 8
            tl.store(REMAINDER + place, (kept - (nearest << 8)).to(tl.int8), inside)
            value = nearest.to(tl.int16).to(tl.bfloat16, bitcast=True)
        tl.store(WEIGHT + place, value, inside)


def launch(weight: Tensor, gradient: Tensor, state: State, scalars: Tensor, rule: Rule) -> None:
    rows = 1 if state.scales is None else len(weight)
    width, (first, second) = weight.numel() // rows, rule.betas
    across = ceil_div(width, reference.BLOCK)
    numbers = width, rows * across, across, 1.0 - first, 1.0 - second, float(rule.weight_decay), rule.salt
    _update[(ceil_div(rows * across, BLOCKS),)](weight, gradient, *state, scalars, *numbers, BLOCKS, num_warps=WARPS)
