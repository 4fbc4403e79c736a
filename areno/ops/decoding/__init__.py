"""The mixers' ops for sampling. Each goes on from a cache and updates it, and none has a gradient.

Tensors are [rows, length, ...], padded on the right. A prompt takes the training kernels. A step of one token takes
the kernels here, which never wait for the host. The results at padding are finite, and mean nothing.
"""

from collections.abc import Hashable

from torch import Tensor

from areno.ops.attention import causal_attention
from areno.ops.attention.documents import Documents
from areno.ops.backend import use_triton, use_triton_products, widen
from areno.ops.decoding import reference
from areno.ops.decoding.cache import Continuation
from areno.ops.decoding.reference import Decay, Scoring


def attend(
    q: Tensor, k: Tensor, v: Tensor, continuation: Continuation, scoring: Scoring, name: Hashable = None
) -> Tensor:
    """As `causal_attention`. Layers with the same `name` have the same keys and values, and keep one copy of them."""
    keys, values = (continuation.by_token(x, name and (name, part)) for part, x in enumerate((k, v)))
    if use_triton_products(q):
        from areno.ops.decoding.kernels.attention import attend_to_cache, remember
    else:
        from areno.ops.decoding.reference import attend_to_cache, remember

    if not continuation.is_opening:
        return attend_to_cache(q, k, v, keys, values, continuation, scoring)
    remember(k, v, keys, values, continuation)
    documents = Documents.from_positions(continuation.positions(q.shape[1]))
    return causal_attention(q, k, v, documents, **scoring._asdict())


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, continuation: Continuation, *, silu: bool = True
) -> Tensor:
    """As `causal_conv1d`."""
    history = continuation.by_slot((weight.shape[1] - 1, x.shape[2]), x)
    if x.shape[1] == 1 and use_triton(x):
        from areno.ops.decoding.kernels.states import convolution_step

        return convolution_step(x, weight, bias, history, continuation, silu)
    return reference.convolve(x, weight, bias, history, continuation, silu)


def ssd(
    x: Tensor, dt: Tensor, B: Tensor, C: Tensor, D: Tensor, decay: Decay, continuation: Continuation
) -> Tensor:  # fmt: skip
    """As `ops.ssd`."""
    return _scan(C, B, x, dt, None, D, decay, continuation)


def gated_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, decay: Decay, continuation: Continuation
) -> Tensor:
    """As `ops.gated_delta_rule` with `normalize_qk`, where the `decay` gives g from a, and beta is σ(b)."""
    return _scan(q, k, v, a, b, None, decay, continuation)


def _scan(
    q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor | None, D: Tensor | None, decay: Decay,
    continuation: Continuation,
) -> Tensor:  # fmt: skip
    """One token of either scan is the same step but for what it writes: see `reference.scan_step`."""
    states = continuation.by_slot((*v.shape[2:], k.shape[3]), widen(v[:0]))
    if v.shape[1] == 1 and use_triton(v):
        from areno.ops.decoding.kernels.states import scan_step

        return scan_step(q, k, v, a, b, D, decay, states, continuation)
    return reference.scan(q, k, v, a, b, D, decay, states, continuation)


def choose(logits: Tensor, draws: Tensor, temperature: float, top_p: float = 1.0) -> tuple[Tensor, Tensor]:
    """A token for each row of `logits`, and its log-probability under softmax(logits / temperature).

    It is the token at which the cumulative probability reaches the row's draw, in (0, 1]. Only the fewest likeliest
    tokens that reach `top_p` take part. At temperature 0 it is the likeliest, and the logits are not divided.
    """
    if use_triton(logits) and (top_p == 1 or not temperature):
        from areno.ops.decoding.kernels.choice import choose

        return choose(logits, draws, temperature)
    return reference.choose(logits, draws, temperature, top_p)
