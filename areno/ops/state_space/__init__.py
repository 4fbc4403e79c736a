"""Mamba-2's selective scan (SSD), fused. `stages` has the same computation as four separate ops.

Letters: b batch, l length, h heads, p head size, g groups, n state size.
"""

import math
from typing import Any

from torch import Tensor

from areno.ops.backend import use_triton_products
from areno.ops.checks import INTEGERS, check
from areno.ops.state_space import reference
from areno.ops.state_space.arguments import Steps, check_projection


def ssd(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    *,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] | None = None,
    seq_idx: Tensor | None = None,
    initial_state: Tensor | None = None,
    return_final_state: bool = False,
) -> Any:
    """For every head, which takes B and C from its group,

        Δ_t = clamp(softplus(dt_t + dt_bias), dt_limit)       each part optional
        S_t = exp(Δ_t A) S_(t-1) + Δ_t x_t B_tᵀ               S is [p, n], and Δ A must not be positive
        y_t = S_t C_t + D x_t

    x is [b, l, h, p], dt is [b, l, h], B and C are [b, l, g, n] in the dtype of x, and A, D and dt_bias are [h].
    S starts as `initial_state` [b, h, p, n], and anew from 0 wherever `seq_idx` [b, l] changes.

    Returns y, like x; with `return_final_state`, (y, the last S), and that in float32 at least.
    """
    check("x", x, ("batch", "length", "heads", "head size"))
    check_projection("B", B, x)
    check("C", C, B.shape, dtypes=(x.dtype,), device=x.device)
    (b, length, h, p), n, device = x.shape, B.shape[3], x.device
    check("dt", dt, (b, length, h), device=device)
    for name, per_head in ("A", A), ("D", D), ("dt_bias", dt_bias):
        check(name, per_head, (h,), device=device)
    check("seq_idx", seq_idx, (b, length), dtypes=INTEGERS, device=device)
    check("initial_state", initial_state, (b, h, p, n), device=device)
    low, high = dt_limit or (-math.inf, math.inf)
    if not low <= high:
        raise ValueError(f"dt_limit: expected (low, high) with low <= high, got {dt_limit}")

    steps = Steps(dt_softplus, float(low), float(high))
    if use_triton_products(x) and x.numel() and n:
        from areno.ops.state_space.fused import FusedSSD

        return FusedSSD.apply(seq_idx, steps, return_final_state, x, dt, B, C, A, D, dt_bias, initial_state)
    y, final = reference.ssd(x, dt, A, B, C, D, dt_bias, initial_state, seq_idx, steps)
    return (y, final) if return_final_state else y
