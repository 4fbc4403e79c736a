"""The four stages of the chunked algorithm, for those who need what lies between them. Their chain equals `ssd`.

Each has a kernel for its value, and takes its gradients from the PyTorch formula. To train, `ssd` is several times
faster. Letters are as there, with c chunks of q tokens; the last chunk is padded with tokens that change nothing.
"""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from areno.ops.backend import ceil_div, dense, use_triton_products
from areno.ops.checks import check
from areno.ops.state_space import reference
from areno.ops.state_space.arguments import Steps, check_projection

_X = ("batch", "length", "heads", "head size")


def ssd_chunk_cumsum(
    dt: Tensor, A: Tensor, dt_bias: Tensor | None = None, chunk_size: int = 256, dt_softplus: bool = False
) -> tuple[Tensor, Tensor]:
    """From dt [b, l, h]: Δ, and the running sum of Δ A inside each chunk. Both are [b, h, c, q], float32 at least."""
    check("dt", dt, _X[:3])
    check("A", A, dt.shape[2:], device=dt.device)
    check("dt_bias", dt_bias, dt.shape[2:], device=dt.device)
    if chunk_size < 1:
        raise ValueError(f"chunk_size: expected 1 or more, got {chunk_size}")
    return _run(reference.chunk_cumsum, dt, A, dt_bias, size=chunk_size, steps=Steps(dt_softplus))


def ssd_chunk_state(x: Tensor, B: Tensor, dt: Tensor, dA_cumsum: Tensor) -> Tensor:
    """What each chunk's own tokens leave in the state at its end: [b, c, h, p, n], float32 at least."""
    _check_chunks(x, B, dt, dA_cumsum)
    return _run(reference.chunk_state, x, B, dt, dA_cumsum)


def ssd_state_passing(states: Tensor, dA_cumsum: Tensor) -> Tensor:
    """From each chunk's own state, the state that enters each chunk: [b, c, h, p, n], float32 at least."""
    check("states", states, ("batch", "chunks", "heads", "head size", "state size"))
    b, c, h = states.shape[:3]
    check("dA_cumsum", dA_cumsum, (b, h, c, "chunk size"), device=states.device)
    return _run(reference.state_passing, states, dA_cumsum)


def ssd_chunk_scan(
    x: Tensor, states: Tensor, C: Tensor, dA_cumsum: Tensor, D: Tensor | None = None, *, B: Tensor, dt: Tensor
) -> Tensor:
    """y, like x [b, l, h, p]: the part of the entering `states` [b, chunks, h, p, n], that of the chunk, and D x."""
    _check_chunks(x, B, dt, dA_cumsum)
    check("C", C, B.shape, dtypes=(x.dtype,), device=x.device)
    check("states", states, (x.shape[0], dt.shape[2], *x.shape[2:], B.shape[3]), device=x.device)
    check("D", D, x.shape[2:3], device=x.device)
    return _run(reference.chunk_scan, x, states, C, dA_cumsum, D, B, dt)


def _check_chunks(x: Tensor, B: Tensor, dt: Tensor, dA_cumsum: Tensor) -> None:
    check("x", x, _X)
    check_projection("B", B, x)
    b, length, h, _ = x.shape
    check("dt", dt, (b, h, "chunks", "chunk size"), device=x.device)
    check("dt", dt, (b, h, ceil_div(length, max(dt.shape[3], 1)), dt.shape[3]))
    check("dA_cumsum", dA_cumsum, dt.shape, device=x.device)


def _run(formula: Callable[..., Any], *tensors: Any, **options: Any) -> Any:
    if not use_triton_products(tensors[0]) or any(t is not None and t.numel() == 0 for t in tensors):
        return formula(*tensors, **options)
    kernel = getattr(import_module("areno.ops.state_space.stage_kernels"), formula.__name__)
    return _Stage.apply(partial(kernel, **options), partial(formula, **options), *tensors)


class _Stage(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: Callable[..., Any], formula: Callable[..., Any], *tensors: Tensor | None) -> Any:
        ctx.formula = formula
        ctx.save_for_backward(*tensors)
        return kernel(*map(dense, tensors))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        inputs = [None if t is None else t.detach().requires_grad_() for t in ctx.saved_tensors]
        with torch.enable_grad():
            torch.autograd.backward(ctx.formula(*inputs), upstream)
        return None, None, *(None if t is None else t.grad for t in inputs)
