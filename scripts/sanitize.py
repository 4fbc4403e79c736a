"""Runs the Mamba-2 kernels, forward and backward, for compute-sanitizer to watch. It checks no values: the tests do.

    PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --target-processes application-only python scripts/sanitize.py

Without the variable, tensors share large allocations, and a stray access would land in a neighbour unnoticed.
"""

from typing import Any

import torch
from torch import Tensor

from areno import ops

LENGTHS = [1, 63, 64, 65, 700, 2049]
# Batch, heads, groups, head size, state size: walks in segments, whole walks, and sizes that fill no tile.
SHAPES = [((2, 4, 2, 64, 128), torch.bfloat16), ((2, 80, 1, 64, 128), torch.bfloat16), ((1, 2, 1, 40, 24), torch.float)]


def both_passes(outputs: Any) -> None:
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    torch.autograd.backward(outputs, [torch.ones_like(y) for y in outputs])


def exercise(shape: tuple[int, ...], dtype: torch.dtype, length: int) -> None:
    def draw(*size: int, dtype: torch.dtype = dtype) -> Tensor:
        return torch.randn(size, dtype=dtype, device="cuda", requires_grad=True)

    b, h, g, p, n = shape
    x, dt, B, C = (draw(b, length, *size) for size in [(h, p), (h,), (g, n), (g, n)])
    A, D, bias, state = (draw(*size, dtype=torch.float) for size in [(h,), (h,), (h,), (b, h, p, n)])
    seq_idx = (torch.rand(b, length, device="cuda") < 0.02).cumsum(1, dtype=torch.int32)
    options = {"dt_softplus": True, "seq_idx": seq_idx, "initial_state": state, "return_final_state": True}
    both_passes(ops.ssd(x, dt, -A.abs(), B, C, D=D, dt_bias=bias, **options))
    both_passes(ops.ssd(x, dt.abs(), -A.abs(), B, C))
    width = h * p
    both_passes(ops.causal_conv1d(draw(b, length, width + 8), draw(width + 8, 4), draw(width + 8), seq_idx=seq_idx))
    both_passes(ops.gated_rms_norm(x.flatten(2), draw(b, length, width), draw(width), group_size=width // g))


if __name__ == "__main__":
    for shape, dtype in SHAPES:
        for length in LENGTHS:
            exercise(shape, dtype, length)
        torch.cuda.synchronize()
        print("ran", shape, dtype, flush=True)
