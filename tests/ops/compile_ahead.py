"""Compiles the kernels for a GPU that is not here, and prints a line about each. Takes a compute capability.

The interpreter accepts code that the compiler refuses, and knows no limits. This runs in a process of its own because
Triton chooses between the two on import.
"""

import json
import sys
import threading
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from areno.ops import backend, rehearsal

CAPABILITY = int(sys.argv[1])
BINARIES = {}


def compiled(src, metadata, **_):
    ahead = threading.current_thread() is not threading.main_thread() and rehearsal.requested.get() is None
    BINARIES[metadata["hash"]] = {
        "module": src.fn.module,
        "name": src.name,
        "shared": metadata["shared"],
        "ahead": ahead,
    }


def launcher(src, metadata):
    return lambda *arguments: BINARIES[metadata.hash].update(launched=True)


DRIVER = SimpleNamespace(
    get_current_target=lambda: GPUTarget("cuda", CAPABILITY, 32),
    get_current_device=lambda: 0,
    get_current_stream=lambda device: 0,
    launcher_cls=launcher,
    utils=SimpleNamespace(
        get_device_properties=lambda device: {"max_shared_mem": 2**30},  # the test holds them to the real limit
        load_binary=lambda *arguments: ("module", "function", 0, 0, 1024),
    ),
)


def draw(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def both_ways(outputs):
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    torch.autograd.backward(outputs, [torch.ones_like(y) for y in outputs])


def main():
    triton.runtime.driver.set_active(DRIVER)
    triton.knobs.compilation.listener = compiled
    stand_ins = SimpleNamespace(use_triton=lambda x: True, has_large_shared_memory=lambda x: CAPABILITY >= 90)
    for module in [module for name, module in sys.modules.items() if name.startswith(backend.__package__)]:
        vars(module).update({name: value for name, value in vars(stand_ins).items() if hasattr(module, name)})

    from areno import ops
    from areno.ops.attention import Documents, causal_attention
    from areno.ops.frozen import fp8_kernels
    from areno.ops.frozen.dense import Dense
    from areno.ops.lora import LARGEST_FUSED_RANK, Adapter, Gate, Projection, lora_mlp
    from areno.ops.lora.gate_kernels import gate_backward
    from areno.ops.rotary import HeadNorm, split_and_rope

    def projection(width, *heights, dtype, rank):
        rank //= len(heights)
        adapters = tuple(Adapter(draw(rank, width), draw(height, rank), 2.0) for height in heights)
        return Projection(Dense((draw(sum(heights), width, dtype=dtype).detach(),)), adapters)

    documents, table = Documents.from_positions(torch.arange(8)[None]), draw(8, 128).detach()
    for dim, dtype in [*((dim, torch.bfloat16) for dim in (64, 128, 256, 512)), (512, torch.float32)]:
        both_ways(causal_attention(*(draw(1, 8, 2, dim, dtype=dtype) for _ in "qkv"), documents, scale=0.1))
    for dtype in torch.bfloat16, torch.float32:
        x, g = draw(1, 8, 2, 128, dtype=dtype), draw(1, 8, 2, dtype=torch.float32)
        both_ways(ops.gated_delta_rule(x, x, x, g, g, normalize_qk=True, seq_idx=documents.seq_idx))
    for dtype, rank in [
        (torch.bfloat16, 32),
        (torch.bfloat16, LARGEST_FUSED_RANK),
        (torch.float32, LARGEST_FUSED_RANK),
    ]:
        projections = projection(64, 256, 256, dtype=dtype, rank=rank), projection(256, 64, dtype=dtype, rank=rank)
        both_ways(lora_mlp(draw(8, 64, dtype=dtype), *projections, Gate("silu")))
    if CAPABILITY >= 89:
        values, scales = fp8_kernels.quantize_rows(draw(8, 16384), draw(16384, 1, dtype=torch.float32))
        fp8_kernels.transposed(values)
        fp8_kernels.dequantize_rows(values, scales, torch.bfloat16)
        gate_backward(values, scales, draw(8, 32), draw(16384, 32), draw(16, 8192), draw(8, 8192), draw(8, 16), "silu")
    both_ways(ops.gelu(ops.gelu_tanh_and_mul(draw(8, 2048))))
    both_ways(ops.rms_norm(draw(8, 8192), draw(8192), residual=draw(8, 8192)))
    both_ways(split_and_rope(draw(8, 8, 128), table, table, 2, HeadNorm(draw(128), draw(128), 1e-6, 0.0)))
    both_ways(ops.linear_logprobs(draw(8, 16), draw(128256, 16).detach(), torch.arange(8), softcap=30.0))
    for n, dtype in [(4, torch.bfloat16), (8, torch.float32)]:
        streams, rows = draw(8, n, 4096, dtype=dtype), n * (n + 2)
        site = (draw(*shape, dtype=torch.float32) for shape in [(rows, n * 4096), (3,), (rows,)])
        u, post, comb = ops.mhc.pre(streams, *site, iters=2)
        both_ways(ops.mhc.post(u, streams, post, comb))
    for p, n in (64, 128), (128, 256):
        x, dt, A, B = draw(1, 8, 2, p), draw(1, 8, 2), draw(2), draw(1, 8, 1, n)
        both_ways(ops.ssd(x, dt, A, B, B, D=A, dt_bias=A, dt_softplus=True, seq_idx=documents.seq_idx))
    both_ways(ops.causal_conv1d(draw(1, 8, 128), draw(128, 4), draw(128), seq_idx=documents.seq_idx))
    both_ways(ops.gated_rms_norm(draw(8, 8192), draw(8, 8192), draw(8192)))


if __name__ == "__main__":
    main()
    print(*map(json.dumps, BINARIES.values()), sep="\n")
