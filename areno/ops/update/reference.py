"""The update in PyTorch, a few rows at a time. It draws the same random bits as the kernel."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK = 256
"""So many 8-bit moments share a scale. A block ends with its row, so that FSDP can split the scales as it does rows."""
EPSILON = 1e-8
GPU_ELEMENTS, CPU_ELEMENTS = 2**23, 2**17
"""In a chunk, which bounds the float32 temporaries."""
MIXERS = (0x2C1B3C6D, 0x297A2D39, 0x5BD1E995)
"""Odd factors, which spread each bit of a counter over the higher ones."""


class State(NamedTuple):
    """What is kept for a weight [rows, ...]. The first three have its shape."""

    remainder: Tensor | None = None
    """int8, for a bfloat16 weight: what rounding to that left over, in 256ths of its last bit."""
    exp_avg: Tensor | None = None
    """The mean of the gradient: float32, bfloat16, or int8 codes c that stand for ±c² scales."""
    exp_avg_sq: Tensor | None = None
    """The mean of its square: float32, bfloat16, or uint8 codes c that stand for c⁴ scales."""
    scales: Tensor | None = None
    """float32 [rows, blocks, 2], for the codes of each of the two."""


class Rule(NamedTuple):
    betas: tuple[float, float]
    weight_decay: float
    salt: int
    """Differs between weights, so that their draws do."""


def update(weight: Tensor, gradient: Tensor, state: State, scalars: Tensor, rule: Rule) -> None:
    lr, factor, step, first_correction, second_correction = scalars.tolist()
    if not step:
        return
    weight, gradient = torch.atleast_1d(weight, gradient)
    state = State(*(None if x is None else torch.atleast_1d(x) for x in state))
    width, (first, second) = weight[0].numel(), rule.betas
    height = max((CPU_ELEMENTS if weight.is_cpu else GPU_ELEMENTS) // width, 1)
    key = _mix(_mix(torch.tensor(int(step), dtype=torch.int32)) + rule.salt)
    for top in range(0, len(weight), height):
        rows = slice(top, top + height)
        part, direction = weight[rows], gradient[rows].float() * factor
        remainder, means, squares, scales = (None if x is None else x[rows] for x in state)
        places = torch.arange(top * width, top * width + part.numel(), device=part.device).int()
        noise = _mix(places.view(part.shape) ^ key)
        if means is not None and squares is not None:
            mean_scales, square_scales = (None, None) if scales is None else scales.unbind(-1)
            mean = _read(means, mean_scales).lerp_(direction, 1 - first)
            square = _read(squares, square_scales).lerp_(direction.square_(), 1 - second)
            _write(means, mean_scales, mean, noise >> 8 & 0xFFF)
            _write(squares, square_scales, square, noise >> 20 & 0xFFF)
            direction = (mean / first_correction).div_((square / second_correction).sqrt_().add_(EPSILON))
        value = exact(part, remainder)
        value = value - direction.add_(value, alpha=rule.weight_decay).mul_(lr)
        if remainder is None:
            part.copy_(value)
        else:
            kept = (_bits(value) + (noise & 0xFF)) >> 8
            nearest = (kept + 128) >> 8
            part.view(torch.int16).copy_(nearest)
            remainder.copy_(kept - (nearest << 8))


def exact(weight: Tensor, remainder: Tensor | None) -> Tensor:
    """The weight with its remainder, in float32."""
    wide = weight.float()
    return wide if remainder is None else (wide.view(torch.int32) + (remainder.int() << 8)).view(torch.float32)


def _mix(x: Tensor) -> Tensor:
    for factor in MIXERS:
        x = x * factor
        x ^= x >> 15 & 0x1FFFF
    return x


def _bits(x: Tensor) -> Tensor:
    """A GPU's NaN has all its bits set, and adding to them would carry it over to zero."""
    return x.view(torch.int32).masked_fill(x.isnan(), 0x7FC00000)


def _read(stored: Tensor, scales: Tensor | None) -> Tensor:
    if scales is None:
        return stored.float()
    codes = stored.float()
    return _level(codes, stored.dtype).copysign_(codes).mul_(_spread(scales, stored))


def _write(stored: Tensor, scales: Tensor | None, value: Tensor, noise: Tensor) -> None:
    """`noise` has 12 bits."""
    if stored.dtype == torch.float32:
        stored.copy_(value)
    elif scales is None:
        stored.view(torch.int16).copy_((_bits(value) + (noise << 4) + 8) >> 16)
    else:
        kind, size = stored.dtype, value.abs()
        last = torch.iinfo(kind).max
        blocks = F.pad(size.flatten(1), (0, -size[0].numel() % BLOCK)).unflatten(1, (-1, BLOCK))
        scales.copy_(blocks.amax(2) / last ** (2 if kind.is_signed else 4))
        size /= _spread(scales, stored).clamp(min=torch.finfo().tiny)
        below = (size.sqrt() if kind.is_signed else size.sqrt().sqrt()).floor()
        low, high = _level(below, kind), _level(below + 1, kind)
        codes = below + ((noise + 0.5) / 4096 * (high - low) < size - low)
        # A square that became 0 beside a mean that did not would make the next step enormous.
        stored.copy_(codes.clamp_(0 if kind.is_signed else 1, last).copysign_(value))


def _level(codes: Tensor, kind: torch.dtype) -> Tensor:
    return codes.square() if kind.is_signed else codes.square().square()


def _spread(scales: Tensor, like: Tensor) -> Tensor:
    return scales.repeat_interleave(BLOCK, 1)[:, : like[0].numel()].reshape(like.shape)
