"""Each activation with its derivative, as device functions on float32. The compiler drops whichever is not used."""

import triton
import triton.language as tl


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
        cdf = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        value, slope = x * cdf, cdf + x * 0.3989422804014327 * tl.exp(-0.5 * x * x)
    elif NAME == "sigmoid":
        value = tl.sigmoid(x)
        slope = value * (1 - value)
    elif NAME == "softplus":
        value, slope = _positive_part(x) + _log1p(tl.exp(-tl.abs(x))), tl.sigmoid(x)
    else:
        tl.static_assert(NAME == "relu2")
        value, slope = _positive_part(x) * _positive_part(x), 2 * _positive_part(x)
    return value, slope


@triton.jit
def _times_sigmoid(x: tl.tensor, z: tl.tensor, dz: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """x σ(z) and its derivative by x, given that of z."""
    s = tl.sigmoid(z)
    return x * s, s + x * s * (1 - s) * dz


@triton.jit
def _positive_part(x: tl.tensor) -> tl.tensor:
    return tl.where(x < 0, 0.0, x)  # unlike tl.maximum, this hands a NaN on


@triton.jit
def _log1p(x: tl.tensor) -> tl.tensor:
    """log(1 + x) for x in [0, 1], as the series of 2 atanh(x / (2 + x)): exact for tiny x, and cheaper than a log."""
    z = x / (2 + x)
    w = z * z
    return 2 * z * (1 + w * (1 / 3 + w * (1 / 5 + w * (1 / 7 + w * (1 / 9 + w * (1 / 11 + w * (1 / 13)))))))
