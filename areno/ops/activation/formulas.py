"""Each activation with its derivative, as device functions on float32. The compiler drops whichever is not used."""

import triton
import triton.language as tl

from areno.ops.device import exp, reciprocal, sigmoid


@triton.jit
def value_and_slope(x: tl.tensor, NAME: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    if NAME == "silu":
        value, slope = _times_sigmoid(x, x, 1.0)
    elif NAME == "quick_gelu":
        value, slope = _times_sigmoid(x, 1.702 * x, 1.702)
    elif NAME == "gelu_tanh":
        # (1 + tanh z) / 2 = σ(2z), and the constants are 2 √(2/π) times 1, 0.044715 and 3 · 0.044715.
        z = x * (1.5957691216057308 + 0.07135481627260025 * x * x)
        value, slope = _times_sigmoid(x, z, 1.5957691216057308 + 0.21406444881780073 * x * x)
    elif NAME == "gelu":
        cdf = _normal_cdf(x)
        value, slope = x * cdf, cdf + x * 0.3989422804014327 * exp(-0.5 * x * x)
    elif NAME == "sigmoid":
        value = sigmoid(x)
        slope = value * (1 - value)
    elif NAME == "softplus":
        value, slope = _positive_part(x) + _log1p(exp(-tl.abs(x))), sigmoid(x)
    else:
        tl.static_assert(NAME == "relu2")
        value, slope = _positive_part(x) * _positive_part(x), 2 * _positive_part(x)
    return value, slope


@triton.jit
def gated_and_slopes(
    gate: tl.tensor, up: tl.tensor, NAME: tl.constexpr, LIMIT: tl.constexpr, SHIFT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The formula of a `Gate`, and its derivatives by gate and by up."""
    if LIMIT is not None:
        gate_clamped, up_clamped = gate > LIMIT, tl.abs(up) > LIMIT
        gate = tl.where(gate_clamped, LIMIT, gate)
        up = tl.where(up_clamped, tl.where(up > 0, LIMIT, -LIMIT), up)
    if SHIFT != 0:
        up += SHIFT
    value, slope = value_and_slope(gate, NAME)
    by_gate, by_up = up * slope, value
    if LIMIT is not None:
        by_gate, by_up = tl.where(gate_clamped, 0.0, by_gate), tl.where(up_clamped, 0.0, by_up)
    return value * up, by_gate, by_up


@triton.jit
def _times_sigmoid(x: tl.tensor, z: tl.tensor, dz: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """x σ(z) and its derivative by x, given that of z."""
    s = sigmoid(z)
    return x * s, s + x * s * (1 - s) * dz


@triton.jit
def _normal_cdf(x: tl.tensor) -> tl.tensor:
    """(1 + erf(x / √2)) / 2 to within 2e-7. With `tl.erf` the kernel would be bound by arithmetic, not by memory.

    The polynomial is a minimax fit of log2 Φ(-a) on [0, 6.5], and goes on falling beyond it.
    """
    a = tl.abs(x)
    high = -5.71856103e-4 + a * (-2.01044711e-5 + a * (7.53857603e-6 + a * -4.24446764e-7))
    tail = tl.exp2(-1 + a * (-1.15111949 + a * (-0.459070181 + a * (-0.0529249907 + a * (7.66647748e-3 + a * high)))))
    return tl.where(x < 0, tail, 1 - tail)


@triton.jit
def _positive_part(x: tl.tensor) -> tl.tensor:
    return tl.where(x < 0, 0.0, x)  # unlike tl.maximum, this hands a NaN on


@triton.jit
def _log1p(x: tl.tensor) -> tl.tensor:
    """log(1 + x) for x in [0, 1], as the series of 2 atanh(x / (2 + x)): exact for tiny x, and cheaper than a log."""
    z = x * reciprocal(2 + x)
    w = z * z
    return 2 * z * (1 + w * (1 / 3 + w * (1 / 5 + w * (1 / 7 + w * (1 / 9 + w * (1 / 11 + w * (1 / 13)))))))
