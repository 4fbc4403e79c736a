"""One op in bfloat16, forward and backward, with a gradient for every input.

A floor is the time to read each input and write each result once, at the speed of a copy. Extra memory counts the
output and the gradients too. Errors are relative, against areno's PyTorch path in float64, which the tests hold to the
token-by-token formula.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import triton
from torch import Tensor

from areno import ops
from areno.ops.attention import Documents, causal_attention
from benchmarks import bench
from benchmarks.bench import draw
from benchmarks.cases import Figures

draw32 = partial(draw, dtype=torch.float32)


def measure(
    op: Callable[..., Tensor], inputs: dict[str, Tensor], *, floor_bytes: int = 0,
    exact: Callable[..., Tensor] | None = None, warm: int = 3, timed: int = 30, profiled: int = 5,
) -> Figures:  # fmt: skip
    """`op` and `exact` take the inputs in their order."""
    tensors = [x.requires_grad_() for x in inputs.values()]
    start = bench.age()
    upstream = torch.randn_like(op(*tensors))

    def both_passes(op: Callable[..., Tensor] = op, tensors: list[Tensor] = tensors) -> list[Tensor]:
        # A model hands over to autograd's thread once a step, not once an op.
        with torch.autograd.set_multithreading_enabled(False):
            y = op(*tensors)
            return [y.detach(), *torch.autograd.grad(y, tensors, upstream.to(y.dtype))]

    both_passes()
    figures: Figures = {"First call s": f"{bench.age() - start:.1f}"}
    if exact:
        truths = both_passes(exact, [x.detach().double().requires_grad_() for x in tensors])
        for name, result, truth in zip(["y", *(f"d{name}" for name in inputs)], both_passes(), truths, strict=True):
            figures[f"Error of {name}"] = f"{(result - truth).norm() / truth.norm():.1e}"
        del truths, result, truth
    bench.forget_memory()
    held = bench.peak_bytes()
    times = bench.measure(bench.repeating(both_passes), warm, timed, profiled)
    times["Extra MiB"] = (bench.peak_bytes() - held) // 2**20
    if floor_bytes:
        times["Floor ms"] = bench.digits(bench.copy_ms(floor_bytes))
    bench.notes.append(f"Triton {triton.__version__}")
    return times | figures


def traffic(inputs: dict[str, Tensor], output: Tensor) -> int:
    """The forward pass reads the inputs and writes the output. The backward pass reads both, and writes gradients."""
    return 3 * sum(x.nbytes for x in inputs.values()) + 2 * output.nbytes


def borders(contender: str, rows: int, length: int) -> dict[str, Tensor]:
    """For a packed contender, a new document every 300 tokens or so."""
    starts = torch.rand(rows, length, device=bench.DEVICE) < 1 / 300
    return {"seq_idx": starts.cumsum(1, dtype=torch.int32)} if contender.endswith("packed") else {}


def attention(contender: str, rows: int, length: int, heads: int, dim: int, **timing: int) -> Figures:
    """areno's kernel for packed rows, each of which is one document here, beside PyTorch's for whole rows."""
    inputs = {name: draw(rows, length, heads if name == "q" else heads // 4, dim) for name in "qkv"}
    documents = Documents.from_positions(torch.arange(length, device=bench.DEVICE).expand(rows, -1))

    def sdpa(*qkv: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in qkv), is_causal=True, enable_gqa=True)

    if contender == "sdpa" and dim > 256:
        bench.notes.append("not at its best: it has no fast kernel for heads this wide")
    op = sdpa if contender == "sdpa" else partial(causal_attention, documents=documents, scale=dim**-0.5)
    return measure(op, inputs, **timing)


def delta_rule(
    contender: str, rows: int, length: int, heads: int, key_heads: int | None = None, dim: int = 128, **timing: int
) -> Figures:
    """With q and k normalised inside the op. The heads' decays range from a few tokens to a thousand."""
    q, k, v = (draw(rows, length, n or heads, dim) for n in (key_heads, key_heads, heads))
    g = -F.softplus(draw32(rows, length, heads)) * torch.logspace(-3, 0, heads, device=bench.DEVICE)
    inputs = {"q": q, "k": k, "v": v, "g": g, "beta": draw(rows, length, heads).sigmoid()}
    op = ours = partial(ops.gated_delta_rule, normalize_qk=True, **borders(contender, rows, length))
    if contender == "fla":
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule

        def op(*inputs: Tensor) -> Tensor:
            return chunk_gated_delta_rule(*inputs, use_qk_l2norm_in_kernel=True)[0]

    return measure(op, inputs, floor_bytes=traffic(inputs, v), exact=ours, **timing)


def ssd(contender: str, rows: int, length: int, heads: int, groups: int, **timing: int) -> Figures:
    """Heads of 64 and a state of 128. A and dt_bias are spread as in a fresh model. mamba_ssm-N has chunks of N."""
    x, dt, B, C = (draw(rows, length, *size) for size in [(heads, 64), (heads,), (groups, 128), (groups, 128)])
    A = -1 - 15 * torch.rand(heads, device=bench.DEVICE)
    inputs = {"x": x, "dt": dt, "A": A, "B": B, "C": C, "D": draw32(heads), "bias": draw32(heads) - 4}
    options, scan = {"dt_softplus": True, **borders(contender, rows, length)}, ops.ssd
    if contender.startswith("mamba_ssm"):
        from mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined

        scan = partial(mamba_chunk_scan_combined, chunk_size=int(contender.partition("-")[2]))

    def call(scan: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        return scan(*inputs[:5], D=inputs[5], dt_bias=inputs[6], **options)

    return measure(partial(call, scan), inputs, floor_bytes=traffic(inputs, x), exact=partial(call, ops.ssd), **timing)


def mhc_site(contender: str, width: int, rows: int = 1, length: int = 8192, **timing: int) -> Figures:
    """Four streams around an identity sublayer. In the floor, each of the four passes touches each tensor once."""
    site, parameters = {"areno": _areno_site, "liger": _liger_site, "compile": _compiled_site}[contender](width)
    X = draw(rows, length, 4, width)
    inputs = {"X": X} | {str(number): parameter for number, parameter in enumerate(parameters)}
    return measure(site, inputs, floor_bytes=37 * X.nbytes // 4, **timing)


def _areno_site(width: int) -> tuple[Callable[..., Tensor], list[Tensor]]:
    def site(X: Tensor, *parameters: Tensor) -> Tensor:
        u, post, comb = ops.mhc.pre(X, *parameters)
        return ops.mhc.post(u, X, post, comb)

    return site, [draw32(24, 4 * width, std=0.02), draw32(3), draw32(24)]


def _liger_site(width: int) -> tuple[Callable[..., Tensor], list[Tensor]]:
    from liger_kernel.transformers import functional as liger

    def site(X: Tensor, *parameters: Tensor) -> Tensor:
        pre, post, comb = liger.liger_mhc_coeffs(X, *parameters)
        return liger.liger_mhc_post_res(X, liger.liger_mhc_pre(X, pre).to(X.dtype), post, comb).to(X.dtype)

    return site, [draw(4 * width, 24, std=0.02), draw32(24), draw32(), draw32(), draw32()]


def _compiled_site(width: int) -> tuple[Callable[..., Tensor], list[Tensor]]:
    from transformers.models.deepseek_v4 import modeling_deepseek_v4 as stock

    module = stock.DeepseekV4HyperConnection(stock.DeepseekV4Config(hidden_size=width))
    module.load_state_dict({name: draw32(*x.shape, std=0.02) for name, x in module.named_parameters()}, assign=True)

    def site(X: Tensor, *_: Any) -> Tensor:
        post, comb, u = module(X)
        return post.to(X.dtype)[..., None] * u[..., None, :] + comb.to(X.dtype).mT @ X

    return torch.compile(site, dynamic=False, disable=bench.tiny), list(module.parameters())


def activation(contender: str, function: str, rows: int = 8192, length: int = 14336, **timing: int) -> Figures:
    y = draw(rows, length)
    inputs = {"x": draw(rows, 2 * length) if function.endswith("_and_mul") else y}
    return measure(getattr(ops, function), inputs, floor_bytes=traffic(inputs, y), **timing)
