"""Device functions that kernels of several families share."""

import triton
import triton.language as tl

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """float32 `x` rounded to the nearest `dtype`. The interpreter would truncate to bfloat16, unlike a GPU."""
    if _INTERPRETED and dtype == tl.bfloat16:
        bits = x.to(tl.float32).to(tl.uint32, bitcast=True)
        bits += 0x7FFF + ((bits >> 16) & 1)
        x = ((bits >> 16) << 16).to(tl.float32, bitcast=True)
    return x.to(dtype)


@triton.jit
def store(pointer: tl.tensor, x: tl.tensor, mask: tl.tensor = None) -> None:
    """Store float32 `x`, rounded to the pointer's dtype."""
    tl.store(pointer, narrow(x, pointer.dtype.element_ty), mask=mask)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor = None) -> tl.tensor:
    """acc + a·b in float32. float32 operands keep their precision, where Triton's default would drop to TF32."""
    if _INTERPRETED:  # which multiplies bfloat16 as if it were integers
        out = tl.dot(a.to(tl.float32), b.to(tl.float32), acc)
    elif a.dtype == tl.float32:
        out = tl.dot(a, b, acc, input_precision="ieee")
    else:
        out = tl.dot(a, b, acc)
    return out


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """tanh in float32. Near 0, where the exponential form cancels, its series takes over."""
    w = x * x
    series = x * (1 + w * (-1 / 3 + w * (2 / 15 + w * (-17 / 315 + w * (62 / 2835)))))
    return tl.where(w < 0.09, series, 1 - 2 / (1 + tl.exp(2 * x)))
