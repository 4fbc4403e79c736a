"""Each op, as it runs on this machine, beside its reference in float64: what `areno doctor` reports."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from areno import ops
from areno.ops import decoding, experts, mhc
from areno.ops.activation import Gate
from areno.ops.attention import causal_attention
from areno.ops.attention.documents import Documents
from areno.ops.decoding.cache import Cache, Place
from areno.ops.experts.four_bit import to_nf4
from areno.ops.frozen.dense import Dense
from areno.ops.logprobs.divergence import Predictions, linear_divergence
from areno.ops.lora import Projection, lora_mlp
from areno.ops.lora.adapters import Adapter

TOLERANCE = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}
"""Of the relative error: a few roundings' worth. A miscompiled kernel is off by about 1."""

LENGTH = 80


class Finding(NamedTuple):
    op: str
    error: float
    """The largest relative error among the output and the gradients."""
    failure: str | None


def self_check(device: torch.device, dtype: torch.dtype) -> Iterator[Finding]:
    for name, (function, *shapes) in CASES.items():
        seeded = torch.Generator().manual_seed(0)
        inputs = [torch.randn(shape, generator=seeded).to(dtype) for shape in shapes]
        try:
            found = _results(function, [x.to(device) for x in inputs])
            truths = _results(function, [x.double() for x in inputs])  # float64 always takes the reference
        except Exception as crash:  # whatever a compiler or a driver raises is the very thing to report
            yield Finding(name, torch.nan, f"{type(crash).__name__}: {crash}")
            continue
        errors = [(x - truth).norm() / truth.norm() for x, truth in zip(found, truths, strict=True)]
        error = torch.stack(errors).max().item()
        yield Finding(name, error, None if error <= TOLERANCE[dtype] else "differs from its reference")


def _results(function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    inputs = [x.detach().requires_grad_() for x in inputs]
    output = function(*inputs)
    upstream = torch.randint(-64, 65, output.shape, generator=torch.Generator().manual_seed(1)) / 32
    gradients = torch.autograd.grad(output, inputs, upstream.to(output)) if output.requires_grad else ()
    return [x.detach().cpu().double() for x in (output, *gradients)]


def _documents(x: Tensor) -> Documents:
    """Two to a row, with a border that falls inside a tile."""
    return Documents.from_positions(torch.arange(LENGTH, device=x.device)[None] % 50)


def _rope(x: Tensor) -> Tensor:
    angles = torch.linspace(0, 9, LENGTH * 32).view(LENGTH, 32).repeat(1, 2)
    return ops.rope(x, angles.cos().to(x), angles.sin().to(x))


def _attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return causal_attention(q, k, v, _documents(q), scale=q.shape[3] ** -0.5)


def _lora_mlp(x: Tensor, *matrices: Tensor) -> Tensor:
    frozen = (torch.randn(192, 64, generator=torch.Generator().manual_seed(2)) / 8).to(x).split(64)
    adapters = tuple(Adapter(a / 8, b / 4, 0.5) for a, b in zip(matrices[::2], matrices[1::2], strict=True))
    gate_up, down = Projection(Dense(frozen[:2]), adapters[:2]), Projection(Dense(frozen[2:]), adapters[2:])
    return lora_mlp(x, gate_up, down, Gate("silu"))


def _routed_mlp(x: Tensor, shares: Tensor, *matrices: Tensor, four_bit: bool) -> Tensor:
    """Every token chooses expert 0, and one of the two others."""
    frozen = (torch.randn(3, 384, 128, generator=torch.Generator().manual_seed(2)) / 11).bfloat16().to(x.device)
    weights = [to_nf4(weight) if four_bit else weight.to(x) for weight in frozen.split(256, 1)]
    adapters = [Adapter(a / 11, b / 4, 0.5) for a, b in zip(matrices[::2], matrices[1::2], strict=True)]
    chosen = torch.tensor([[0, 1 + token % 2] for token in range(LENGTH)], device=x.device)
    gate_up, down = map(experts.Projection, weights, adapters)
    return experts.routed_mlp(x, chosen, shares, gate_up, down, Gate("silu"))


def _logprobs(hidden: Tensor, weight: Tensor) -> Tensor:
    return ops.linear_logprobs(hidden, weight / 8, torch.arange(LENGTH, device=hidden.device) * 7)


def _divergence(hidden: Tensor, weight: Tensor) -> Tensor:
    logits = torch.randn(LENGTH, len(weight), generator=torch.Generator().manual_seed(2)).to(hidden)
    teacher, targets = Predictions(logits, torch.clone, len(weight)), torch.arange(LENGTH, device=hidden.device)
    return linear_divergence(hidden, weight / 8, targets, teacher, "jsd")[0]


def _convolution(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return ops.causal_conv1d(x, weight, bias, seq_idx=_documents(x).seq_idx)


def _ssd(x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor) -> Tensor:
    bias = torch.full_like(A, -2)  # small steps, so that the state carries far
    return ops.ssd(x, dt, -A.abs(), B, C, D=D, dt_bias=bias, dt_softplus=True, seq_idx=_documents(x).seq_idx)


def _delta_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
    seq_idx = _documents(q).seq_idx
    return ops.gated_delta_rule(q, k, v, -g.abs() / 16, beta.sigmoid(), normalize_qk=True, seq_idx=seq_idx)


@torch.no_grad()
def _decoded(op: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """The third of three tokens, which go through the cache one by one."""
    cache = Cache()
    cache.resize(3, 1)
    for past in range(3):
        places = torch.tensor([Place(past=past, new=1)], dtype=torch.int32, device=inputs[0].device)
        out = op(*(x[:, past : past + 1] for x in inputs), decoding.Continuation(cache, places))
    return out


def _decoding_attention(q: Tensor, k: Tensor, v: Tensor, continuation: decoding.Continuation) -> Tensor:
    return decoding.attend(q, k, v, continuation, decoding.Scoring(q.shape[3] ** -0.5))


def _decoding_scan(x: Tensor, gate: Tensor, continuation: decoding.Continuation) -> Tensor:
    taps = (torch.arange(x.shape[2] * 4) % 5 / 4).view(-1, 4).to(x)
    q, k, v = decoding.convolve(x, taps, None, continuation).unflatten(2, (3, 1, -1)).unbind(2)
    return decoding.gated_delta_rule(q, k, v, gate, gate, decoding.Decay(*-taps[0, 1:3, None]), continuation)


@torch.no_grad()
def _choice(logits: Tensor) -> Tensor:
    return decoding.choose(logits * 4, torch.linspace(0.1, 0.9, len(logits), device=logits.device), 1.0)[1]


def _hyper_connection(X: Tensor, fn: Tensor, scale: Tensor, base: Tensor) -> Tensor:
    u, post, comb = mhc.pre(X, fn / 16, scale, base)
    return mhc.post(u, X, post, comb)


_ROWS = (LENGTH, 128)
_ROUTED = (_ROWS, (LENGTH, 2), (3, 16, 128), (3, 256, 16), (3, 16, 128), (3, 128, 16))

CASES: dict[str, tuple] = {
    **{name: (getattr(ops, name), _ROWS) for name in ("silu", "sigmoid", "softplus", "gelu")},
    **{name: (getattr(ops, name), _ROWS) for name in ("silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul")},
    "rms_norm": (ops.rms_norm, _ROWS, (128,)),
    "rope": (_rope, (LENGTH, 2, 64)),
    **{
        f"attention, head {dim}": (_attention, (1, LENGTH, 2, dim), *[(1, LENGTH, 1, dim)] * 2)
        for dim in (64, 128, 256, 512)  # each has kernels of its own
    },
    "lora_mlp": (_lora_mlp, (LENGTH, 64), *[(16, 64), (64, 16)] * 3),
    "routed_mlp": (partial(_routed_mlp, four_bit=False), *_ROUTED),
    "routed_mlp, in 4 bits": (partial(_routed_mlp, four_bit=True), *_ROUTED),
    "linear_logprobs": (_logprobs, (LENGTH, 64), (1000, 64)),
    "linear_divergence": (_divergence, (LENGTH, 64), (1000, 64)),
    "causal_conv1d": (_convolution, (1, LENGTH, 64), (64, 4), (64,)),
    "gated_rms_norm": (ops.gated_rms_norm, _ROWS, _ROWS, (128,)),
    "ssd": (_ssd, (1, LENGTH, 4, 32), (1, LENGTH, 4), (4,), (1, LENGTH, 1, 32), (1, LENGTH, 1, 32), (4,)),
    "gated_delta_rule": (_delta_rule, *[(1, LENGTH, 1, 128)] * 2, (1, LENGTH, 2, 128), *[(1, LENGTH, 2)] * 2),
    "decoding attention": (partial(_decoded, _decoding_attention), (1, 3, 2, 64), *[(1, 3, 1, 64)] * 2),
    "decoding scan": (partial(_decoded, _decoding_scan), (1, 3, 384), (1, 3, 1)),
    "decoding choice": (_choice, (4, 5000)),
    "mhc": (_hyper_connection, (32, 4, 64), (24, 256), (3,), (24,)),
}
"""A function, and the shapes of its arguments."""
