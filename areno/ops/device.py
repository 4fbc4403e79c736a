"""Device functions that kernels of several families share."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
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
def both(mask: tl.tensor, condition: tl.tensor) -> tl.tensor:
    """mask & condition, for a scalar condition. The interpreter makes integers of that, and refuses them as a mask."""
    mask &= condition
    if _INTERPRETED:
        mask = mask.to(tl.int32) != 0
    return mask


@triton.jit
def below(index: tl.tensor, SIZE: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """index < SIZE, as a constant where whole tiles make up SIZE."""
    return tl.full(index.shape, True, tl.int1) if SIZE // TILE * TILE == SIZE else index < SIZE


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
def exp(x: tl.tensor) -> tl.tensor:
    """eˣ in two instructions. `tl.exp` spends three more on results below 1e-38, which are 0 here."""
    return tl.exp2(x * LOG2_E)


@triton.jit
def reciprocal(x: tl.tensor) -> tl.tensor:
    """1 / x for positive x, in a quarter of a division's instructions."""
    root = tl.rsqrt(x)
    return root * root


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return reciprocal(1 + tl.exp2(x * -LOG2_E))


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """tanh in float32. Near 0, where the exponential form cancels, its series takes over."""
    w = x * x
    series = x * (1 + w * (-1 / 3 + w * (2 / 15 + w * (-17 / 315 + w * (62 / 2835)))))
    return tl.where(w < 0.09, series, 2 * sigmoid(2 * x) - 1)


@triton.jit
def zeros(COUNT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    tiles: tl.tuple = ()
    for _ in tl.static_range(COUNT):
        tiles += (tl.zeros((ROWS, COLUMNS), tl.float32),)
    return tiles
