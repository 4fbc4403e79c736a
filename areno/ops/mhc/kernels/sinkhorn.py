"""Sinkhorn's iterations on [tokens, n, n] logits, all in registers.

After a row softmax, the 2·iters − 1 steps divide by column sums and row sums in turn. The backward runs them again,
keeps each step's divisors, and undoes the steps one by one:  y = x / s  gives  dx = (dy − Σ dy·y) / s  and  x = y s.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from areno.ops.backend import ceil_div
from areno.ops.device import store
from areno.ops.launch import Relaunched
from areno.ops.mhc.kernels.tiles import token_numbers


@triton.jit
def cells(N: tl.constexpr) -> tl.tensor:
    """The offsets [1, n, n] of a matrix's entries."""
    return tl.arange(0, N)[None, :, None] * N + tl.arange(0, N)[None, None, :]


@triton.jit
def _softmax(logits: tl.tensor) -> tl.tensor:
    powers = tl.exp(logits - tl.max(logits, axis=2, keep_dims=True))
    return powers / tl.sum(powers, axis=2, keep_dims=True)


@triton.jit
def _iterate(comb: tl.tensor, ITERS: tl.constexpr, EPS: tl.constexpr) -> tl.tuple:
    divisors: tl.tuple = ()
    for step in tl.static_range(2 * ITERS - 1):
        divisors += (tl.sum(comb, axis=1 + step % 2, keep_dims=True) + EPS,)
        comb *= 1 / divisors[step]  # a division a sum, not one an entry
    return comb, divisors


@triton.jit
def balance(logits: tl.tensor, ITERS: tl.constexpr, EPS: tl.constexpr) -> tl.tensor:
    return _iterate(_softmax(logits) + EPS, ITERS, EPS)[0]


@triton.jit
def balance_backward(logits: tl.tensor, grad: tl.tensor, ITERS: tl.constexpr, EPS: tl.constexpr) -> tl.tensor:
    softmax = _softmax(logits)
    comb, divisors = _iterate(softmax + EPS, ITERS, EPS)
    for step in tl.static_range(2 * ITERS - 2, -1, -1):
        grad = (grad - tl.sum(grad * comb, axis=1 + step % 2, keep_dims=True)) * (1 / divisors[step])
        comb *= divisors[step]
    return softmax * (grad - tl.sum(grad * softmax, axis=2, keep_dims=True))


@Relaunched
@triton.jit(do_not_specialize=["tokens"])
def sinkhorn_kernel(
    logits: tl.tensor,
    grad: tl.tensor,
    out: tl.tensor,
    tokens: int,
    N: tl.constexpr,
    ITERS: tl.constexpr,
    EPS: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    t = token_numbers(tl.program_id(0), TOKENS)[:, None, None]
    at, live = t * N * N + cells(N), t < tokens
    z = tl.load(logits + at, live, 0.0).to(tl.float32)
    if grad is None:
        store(out + at, balance(z, ITERS, EPS), live)
    else:
        store(out + at, balance_backward(z, tl.load(grad + at, live, 0.0), ITERS, EPS), live)


def sinkhorn(logits: Tensor, iters: int, eps: float, grad: Tensor | None = None) -> Tensor:
    """comb, or given its gradient `grad`, the gradient of the logits."""
    n, out = logits.shape[-1], torch.empty_like(logits, dtype=torch.float32)
    tokens, tile = logits.numel() // n**2, 128 // n**2
    sinkhorn_kernel[(ceil_div(tokens, tile),)](logits, grad, out, tokens, n, iters, eps, tile, num_warps=1)
    return out
