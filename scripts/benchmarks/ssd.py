"""`areno.ops.ssd` beside mamba_ssm's scan: forward + backward in bfloat16, head size 64, state size 128.

    python scripts/benchmarks/ssd.py [areno] [areno-packed] [mamba_ssm-256] [mamba_ssm-128]

The number is mamba_ssm's chunk size, and "packed" has a document border every 300 tokens or so. All seven inputs take
a gradient. Extra memory counts y and the gradients too.
"""

import json
import sys
from collections.abc import Callable
from functools import partial
from statistics import median

import torch
from measure import alone, busy_ms, extra_bytes, kernel_ms
from torch import Tensor

from areno.ops import ssd

SHAPES = [(4, 2048, 80, 1), (1, 16384, 80, 1), (2, 4096, 128, 8)]  # batch, length, heads, groups
NAMES = ["y", "dx", "ddt", "dA", "dB", "dC", "dD", "dbias"]
ROUNDS = 7


def draw(b: int, length: int, h: int, g: int) -> tuple[list[Tensor], Tensor, Tensor]:
    """The inputs, the upstream gradient and the documents. A and dt_bias are spread as in a fresh Mamba-2."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        sizes = [(h, 64), (h,), (g, 128), (g, 128), (h, 64)]
        x, dt, B, C, dy = (torch.randn(b, length, *size, dtype=torch.bfloat16) for size in sizes)
        inputs = [x, dt, -1 - 15 * torch.rand(h), B, C, torch.randn(h), torch.randn(h) - 4]
        return [t.requires_grad_() for t in inputs], dy, (torch.rand(b, length) < 1 / 300).cumsum(1, dtype=torch.int32)


def both_passes(scan: Callable[..., Tensor], inputs: list[Tensor], dy: Tensor, seq_idx: Tensor | None) -> list[Tensor]:
    x, dt, A, B, C, D, bias = inputs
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
        pieces = [t.detach()[place].double().requires_grad_() for t, place in zip(inputs, places, strict=True)]
        parts = both_passes(ssd, pieces, dy[by_token].double(), seq_idx)
        for truth, place, part in zip(truths, [by_token, *places], parts, strict=True):
            truth[place] += part
    pairs = zip(NAMES, results, truths, strict=True)
    return {name: f"{(result - truth).norm() / truth.norm():.1e}" for name, result, truth in pairs}


def scan_of(contender: str) -> Callable[..., Tensor]:
    if not contender.startswith("mamba_ssm"):
        return ssd
    from mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined

    return partial(mamba_chunk_scan_combined, chunk_size=int(contender.partition("-")[2]))


def compare(contenders: list[str], shape: tuple[int, int, int, int]) -> None:
    inputs, dy, seq_idx = draw(*shape)
    works, accuracy = {}, {}
    for name in contenders:
        case = (inputs, dy, seq_idx if name.endswith("packed") else None)
        works[name] = partial(both_passes, scan_of(name), *case)
        accuracy[name] = errors(works[name](), *case)
    with alone():
        # The host's speed wanders, so the contenders take turns.
        rounds = [{name: kernel_ms(work) for name, work in works.items()} for _ in range(ROUNDS)]
        for name, work in works.items():
            figures = {
                "clock_ms": round(median(times[name] for times in rounds), 3),
                "busy_ms": round(median(busy_ms(work) for _ in range(3)), 3),
                "extra_mib": round(extra_bytes(work) / 2**20, 1),
                "errors": accuracy[name],
            }
            print(json.dumps({"contender": name, "shape": shape} | figures), flush=True)


if __name__ == "__main__":
    for shape in SHAPES:
        compare(sys.argv[1:] or ["areno", "areno-packed", "mamba_ssm-256", "mamba_ssm-128"], shape)
