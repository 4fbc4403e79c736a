"""`areno.ops.ssd` beside mamba_ssm's scan: forward + backward in bfloat16, head size 64, state size 128.

    python scripts/benchmarks/ssd.py [areno] [areno-packed] [mamba_ssm-256] [mamba_ssm-128]

The number is mamba_ssm's chunk size, and "packed" has a document border every 300 tokens or so. All seven inputs take
a gradient. Extra memory counts y and the gradients too. For a true first call, set TRITON_CACHE_DIR to an empty folder.
"""

import json
import os
import sys
from collections.abc import Callable
from functools import partial

import torch
from measure import alone, busy_ms, extra_bytes, kernel_ms
from torch import Tensor

from areno.ops import ssd

SHAPES = [(4, 2048, 80, 1), (1, 16384, 80, 1), (2, 4096, 128, 8)]  # batch, length, heads, groups
NAMES = ["y", "dx", "ddt", "dA", "dB", "dC", "dD", "dbias"]


def draw(b: int, length: int, h: int, g: int) -> tuple[list[Tensor], Tensor, Tensor]:
    """The inputs, the upstream gradient and the documents. A and dt_bias are spread as in a fresh Mamba-2."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        sizes = [(h, 64), (h,), (g, 128), (g, 128), (h, 64)]
        x, dt, B, C, dy = (torch.randn(b, length, *size, dtype=torch.bfloat16) for size in sizes)
        inputs = [x, dt, -1 - 15 * torch.rand(h), B, C, torch.randn(h), torch.randn(h) - 4]
        return inputs, dy, (torch.rand(b, length) < 1 / 300).cumsum(1, dtype=torch.int32)


def both_passes(scan: Callable[..., Tensor], inputs: list[Tensor], dy: Tensor, seq_idx: Tensor | None) -> list[Tensor]:
    x, dt, A, B, C, D, bias = (t.requires_grad_() for t in inputs)
    y = scan(x, dt, A, B, C, D=D, dt_bias=bias, dt_softplus=True, seq_idx=seq_idx)
    return [y.detach(), *torch.autograd.grad(y, inputs, dy)]


def errors(results: list[Tensor], inputs: list[Tensor], dy: Tensor, seq_idx: Tensor | None) -> dict[str, str]:
    """Against float64, which takes the PyTorch path. The tests hold that path to the token-by-token recurrence."""
    truths = [torch.zeros_like(result, dtype=torch.float64) for result in results]
    heads, groups = dy.shape[2], inputs[3].shape[2]
    for first in range(0, heads, 8):  # a few heads at a time, or it would take tens of GB
        some, group = slice(first, first + 8), first * groups // heads
        by_token, by_group = (slice(None), slice(None), some), (slice(None), slice(None), slice(group, group + 1))
        places = [by_token, by_token, some, by_group, by_group, some, some]
        pieces = [t.detach()[place].double() for t, place in zip(inputs, places, strict=True)]
        parts = both_passes(ssd, pieces, dy[by_token].double(), seq_idx)
        for truth, place, part in zip(truths, [by_token, *places], parts, strict=True):
            truth[place] += part
    pairs = zip(NAMES, results, truths, strict=True)
    return {name: f"{(result - truth).norm() / truth.norm():.1e}" for name, result, truth in pairs}


def run(contender: str) -> None:
    scan = ssd
    if contender.startswith("mamba_ssm"):
        from mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined

        scan = partial(mamba_chunk_scan_combined, chunk_size=int(contender.partition("-")[2]))
    for shape in SHAPES:
        inputs, dy, seq_idx = draw(*shape)
        case = (inputs, dy, seq_idx if contender.endswith("packed") else None)
        work = partial(both_passes, scan, *case)
        start = os.times()
        results = work()
        torch.cuda.synchronize()
        *cpu, wall = (now - then for now, then in zip(os.times(), start, strict=True))
        row = {"contender": contender, "shape": shape, "first_s": round(wall, 1), "first_cpu_s": round(sum(cpu), 1)}
        with alone():
            row["clock_ms"] = round(min(kernel_ms(work) for _ in range(5)), 3)  # the host's speed wanders
            row["busy_ms"] = round(busy_ms(work), 3)
            row["extra_mib"] = round(extra_bytes(work) / 2**20, 1)
        print(json.dumps(row | {"errors": errors(results, *case)}), flush=True)


if __name__ == "__main__":
    for name in sys.argv[1:] or ["areno", "areno-packed", "mamba_ssm-256", "mamba_ssm-128"]:
        run(name)
