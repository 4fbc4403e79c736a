"""beta = σ(b) and g = -exp(A_log) · softplus(a + dt_bias), in float32. b and a are slices [b, l, h] of a projection."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from areno.ops.activation.formulas import value_and_slope
from areno.ops.backend import ceil_div
from areno.ops.device import exp, sigmoid, store
from areno.ops.launch import Relaunched

BLOCK = 512


@Relaunched
@triton.jit(do_not_specialize=["size"])
def _gates(
    B: tl.tensor, A: tl.tensor, A_LOG: tl.tensor, BIAS: tl.tensor, G: tl.tensor, BETA: tl.tensor,
    D_BETA: tl.tensor, D_A: tl.tensor, size: int, HEADS: tl.constexpr, STRIDE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Writes G and BETA. Where D_BETA is given, G holds a gradient, and those of b and a go to B and D_A."""
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    head, inside = index % HEADS, index < size
    in_slice = index // HEADS * STRIDE + head
    a = tl.load(A + in_slice, inside, 0.0).to(tl.float32) + tl.load(BIAS + head).to(tl.float32)
    step, slope = value_and_slope(a, "softplus")
    rate = -exp(tl.load(A_LOG + head).to(tl.float32))
    if D_BETA is None:
        tl.store(G + index, rate * step, inside)
        tl.store(BETA + index, sigmoid(tl.load(B + in_slice, inside, 0.0).to(tl.float32)), inside)
    else:
        beta = tl.load(BETA + index, inside, 0.0)
        store(B + in_slice, tl.load(D_BETA + index, inside, 0.0) * beta * (1 - beta), inside)
        store(D_A + in_slice, tl.load(G + index, inside, 0.0) * rate * slope, inside)


def forward(b: Tensor, a: Tensor, A_log: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """(g, beta)"""
    g, beta = (a.new_empty(a.shape, dtype=torch.float32) for _ in range(2))
    _gates[(ceil_div(a.numel(), BLOCK),)](
        b, a, A_log, bias, g, beta, None, None, a.numel(), a.shape[2], a.stride(1), BLOCK
    )
    return g, beta


def backward(
    a: Tensor, A_log: Tensor, bias: Tensor, beta: Tensor, dg: Tensor, d_beta: Tensor, db: Tensor, da: Tensor
) -> None:
    """Fills db and da, which are slices like a."""
    _gates[(ceil_div(a.numel(), BLOCK),)](
        db, a, A_log, bias, dg, beta, d_beta, da, a.numel(), a.shape[2], a.stride(1), BLOCK
    )
