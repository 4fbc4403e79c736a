"""Compiles the kernels for a GPU that is not here, and prints a line about each.

    python tests/ops/compile_ahead.py CAPABILITY GROUP:DTYPE ...        such as: 86 products:bfloat16 others:float16

The interpreter accepts code that the compiler refuses, and knows no limits. This runs in a process of its own because
Triton chooses between the two on import.
"""

import json
import sys
import threading
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from areno import ops
from areno.data import Row, TokenSequence
from areno.data.prefixes import Sharing
from areno.data.shared_batch import collate_shared
from areno.ops import backend, decoding, experts, rehearsal
from areno.ops.attention import Documents, causal_attention
from areno.ops.card import Card
from areno.ops.convolution.branches import convolution_along_branches
from areno.ops.decoding.cache import Cache, Place
from areno.ops.delta_rule.branches import delta_rule_along_branches
from areno.ops.experts.four_bit import to_nf4
from areno.ops.frozen import fp8_kernels, nf4_kernels
from areno.ops.frozen.dense import Dense
from areno.ops.logprobs.divergence import Predictions, linear_divergence
from areno.ops.lora import LARGEST_FUSED_RANK, Adapter, Gate, Projection, lora_linear, lora_mlp
from areno.ops.lora.gate_kernels import gate_backward
from areno.ops.norm import closing_norm
from areno.ops.picks import pick
from areno.ops.rotary import HeadNorm, split_and_rope
from areno.ops.update import Rule, State, update

CAPABILITY = int(sys.argv[1])
BINARIES = {}
DOCUMENTS = Documents.from_positions(torch.arange(8)[None])


def compiled(src, metadata, metadata_group, **_):
    (ir,) = (path for name, path in metadata_group.items() if name.endswith(".ttir"))
    ahead = threading.current_thread() is not threading.main_thread() and rehearsal.requested.get() is None
    BINARIES[metadata["hash"]] = {
        "module": src.fn.module,
        "name": src.name,
        "shared": metadata["shared"],
        "fuses": metadata["enable_fp_fusion"],
        "multiplies": "tt.dot" in Path(ir).read_text(),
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


def draw(*shape, dtype):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def both_ways(outputs):
    outputs = [y for y in (outputs if isinstance(outputs, tuple) else (outputs,)) if y is not None]
    torch.autograd.backward(outputs, [torch.ones_like(y) for y in outputs])


def continuation():
    cache = Cache()
    cache.resize(8, 1)
    return decoding.Continuation(cache, torch.tensor([Place(new=1)], dtype=torch.int32))


def products(dtype):
    """The ops whose kernels multiply matrices, at the sizes that take the most shared memory."""
    half, tensor, wide = dtype != torch.float32, partial(draw, dtype=dtype), partial(draw, dtype=torch.float32)

    def projection(width, *heights, rank):
        rank //= len(heights)
        adapters = tuple(Adapter(wide(rank, width), wide(height, rank), 2.0) for height in heights)
        return Projection(Dense(tensor(sum(heights), width).detach().split(heights)), adapters)

    for dim in (64, 128, 256, 512) if half else (512,):
        both_ways(causal_attention(*(tensor(1, 8, 2, dim) for _ in "qkv"), DOCUMENTS, scale=0.1))
    for dim in (128, 512) if half else (512,):
        decoding.attend(*(tensor(1, 1, 2, dim) for _ in "qkv"), continuation(), decoding.Scoring(0.1, 4, 30.0, wide(2)))
    x, g = tensor(1, 8, 2, 128), wide(1, 8, 2)
    both_ways(ops.gated_delta_rule(x, x, x, g, g, normalize_qk=True, seq_idx=DOCUMENTS.seq_idx))
    for rank in (32, LARGEST_FUSED_RANK) if half else (LARGEST_FUSED_RANK,):
        gate_up, down = projection(64, 256, 256, rank=rank), projection(256, 64, rank=rank)
        both_ways(lora_mlp(tensor(8, 64), gate_up, down, Gate("silu")))
    with torch.no_grad():
        sizes = [(256, LARGEST_FUSED_RANK), (256, 16), (8448, LARGEST_FUSED_RANK), (16384, 16)]
        for height, rank in sizes if half else sizes[:1]:
            lora_linear(tensor(64, 1, 1024), projection(1024, height, 64, rank=2 * rank))
    gate_up = experts.Projection(to_nf4(tensor(2, 512, 256).detach()))
    down = experts.Projection(tensor(2, 256, 256).detach(), Adapter(wide(2, 32, 256), wide(2, 256, 32), 2.0))
    chosen = torch.zeros(8, 1, dtype=torch.long)
    both_ways(experts.routed_mlp(tensor(8, 256), chosen, tensor(8, 1), gate_up, down, Gate("silu")))
    n = 4 if half else 8
    streams, rows = tensor(8, n, 4096), n * (n + 2)
    u, post, comb = ops.mhc.pre(streams, wide(rows, n * 4096), wide(3), wide(rows), iters=2)
    both_ways(ops.mhc.post(u, streams, post, comb))
    for p, n in [(64, 128), (128, 256)] if half else []:
        x, dt, A, B = tensor(1, 8, 2, p), tensor(1, 8, 2), tensor(2), tensor(1, 8, 1, n)
        both_ways(ops.ssd(x, dt, A, B, B, D=A, dt_bias=A, dt_softplus=True, seq_idx=DOCUMENTS.seq_idx))


def branches(dtype, heads=(128, 256)):
    """The forms that those kernels take for shared prefixes. Attention has one backward pass for each of `heads`."""
    ids = torch.arange(8, dtype=torch.int32).numpy()
    documents = collate_shared([Row((TokenSequence(ids, ids > 0),))], Sharing(1, reach=3)).documents
    tiles, tensor = documents.branches.tiles, partial(draw, dtype=dtype)
    for dim in heads:
        both_ways(causal_attention(*(tensor(1, 8, 2, dim) for _ in "qkv"), documents, scale=0.1))
    x = convolution_along_branches(tensor(1, 8, 256), tensor(256, 4), tensor(256), tiles).view(1, -1, 2, 128)
    g = pick(draw(1, 8, 2, dtype=torch.float32), tiles.spread)
    both_ways(delta_rule_along_branches(x, x, x, g, g, tiles))


def others(dtype):
    tensor = partial(draw, dtype=dtype)
    both_ways(ops.gelu(ops.gelu_tanh_and_mul(tensor(8, 2048))))
    both_ways(ops.rms_norm(tensor(8, 8192), tensor(8192), residual=tensor(8, 8192)))
    both_ways(closing_norm(tensor(8, 8192), tensor(8, 8192), tensor(8192).detach(), tensor(1).detach(), 1e-6, 0.0))
    both_ways(ops.gated_rms_norm(tensor(8, 8192), tensor(8, 8192), tensor(8192)))
    table, norm = tensor(8, 128).detach(), HeadNorm(tensor(128), tensor(128), 1e-6, 0.0)
    both_ways(split_and_rope(tensor(8, 8, 128), table, table, 2, norm))
    both_ways(ops.linear_logprobs(tensor(8, 16), tensor(128256, 16).detach(), torch.arange(8), softcap=30.0))
    for head in (tensor(128256, 16).detach(), tensor(128256, 16)):
        both_ways(
            ops.linear_logprobs(tensor(8, 16), head, torch.arange(8), float32_logits=True, entropies=torch.ones(8))
        )
    teacher = Predictions(tensor(8, 128256).detach(), torch.clone, 128256, softcap=30.0)
    head = tensor(128256, 16).detach()
    both_ways(linear_divergence(tensor(8, 16), head, torch.arange(8), teacher, "jsd")[0])
    both_ways(ops.causal_conv1d(tensor(1, 8, 128), tensor(128, 4), tensor(128), seq_idx=DOCUMENTS.seq_idx))
    x, gate, decay = tensor(1, 1, 2, 128), tensor(1, 1, 2), decoding.Decay(tensor(2), tensor(2))
    for length in (1, 2):
        decoding.convolve(tensor(1, length, 256), tensor(256, 4), tensor(256), continuation())
    decoding.gated_delta_rule(x, x, x, gate, gate, decay, continuation())
    decoding.ssd(x, gate, x, x, tensor(2), decay, continuation())
    for temperature in (0.0, 0.7):
        decoding.choose(tensor(2, 128256), torch.ones(2), temperature)
    weight, codes = tensor(8, 300).detach(), torch.zeros(8, 300, dtype=torch.int8)
    moments = State(codes if dtype == torch.bfloat16 else None, codes, codes.byte(), torch.zeros(8, 2, 2))
    update(
        weight if dtype == torch.bfloat16 else weight.float(), weight, moments, torch.ones(5), Rule((0.9, 0.9), 0, 0)
    )
    state = {"shape": (64, 64), "dtype": dtype, "blocksize": 64, "code": torch.ones(16), "absmax": torch.ones(64)}
    nf4_kernels.unpack([torch.ones(2048, dtype=torch.uint8)], [SimpleNamespace(**state, nested=False, state2=None)])


def fp8(dtype):
    tensor = partial(draw, dtype=dtype)
    values, scales = fp8_kernels.quantize_rows(tensor(8, 16384), draw(16384, 1, dtype=torch.float32))
    fp8_kernels.transposed(values)
    shapes = [(8, 32), (16384, 32), (16, 8192), (8, 8192), (8, 16)]
    gate_backward(values, scales, *(tensor(*shape) for shape in shapes), "silu")


def main():
    triton.runtime.driver.set_active(DRIVER)
    triton.knobs.compilation.listener = compiled
    card = Card(divmod(CAPABILITY, 10))
    stand_ins = {
        "use_triton": lambda x: card.runs_triton,
        "use_triton_products": lambda x: card.runs_products,
        "has_large_shared_memory": lambda x: card.has_large_shared_memory,
    }
    for module in [module for name, module in sys.modules.items() if name.startswith(backend.__package__)]:
        vars(module).update({name: value for name, value in stand_ins.items() if hasattr(module, name)})
    for argument in sys.argv[2:]:
        group, dtype = argument.split(":")
        {"products": products, "branches": branches, "others": others, "fp8": fp8}[group](getattr(torch, dtype))


if __name__ == "__main__":
    main()
    print(*map(json.dumps, BINARIES.values()), sep="\n")
