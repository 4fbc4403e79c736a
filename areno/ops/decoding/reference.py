"""Decoding in PyTorch. Its attention reads the rows' places on the host, so a CUDA graph cannot record that."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from areno.ops.backend import widen
from areno.ops.convolution import causal_conv1d
from areno.ops.decoding.cache import NEW, Buffer, Continuation
from areno.ops.decoding.slots import keep, recalled
from areno.ops.delta_rule import gated_delta_rule
from areno.ops.state_space import ssd

QUERIES = 128
"""At a time, which bounds the scores."""


class Scoring(NamedTuple):
    """The options of `causal_attention`."""

    scale: float
    window: int | None = None
    softcap: float | None = None
    sinks: Tensor | None = None


class Decay(NamedTuple):
    """A scan's step is Δ = clamp(softplus(a + bias), limit), and over it the state decays by exp(-exp(A_log) Δ)."""

    A_log: Tensor
    bias: Tensor
    limit: tuple[float, float] = (0.0, math.inf)


def _tokens_at(positions: Tensor, continuation: Continuation) -> Tensor:
    """Where the cache has these positions [rows, ...] of each row."""
    _, prompt_start, prompt_length, own_start, *_ = continuation.places[:, :, None].unbind(1)
    return positions + torch.where(positions < prompt_length, prompt_start, own_start - prompt_length)


def remember(k: Tensor, v: Tensor, keys: Buffer, values: Buffer, continuation: Continuation) -> None:
    real = continuation.is_real(k.shape[1])
    tokens = _tokens_at(continuation.positions(k.shape[1]), continuation)[real]
    keys.tensor[tokens], values.tensor[tokens] = k[real], v[real]


def attend_to_cache(
    q: Tensor, k: Tensor, v: Tensor, keys: Buffer, values: Buffer, continuation: Continuation, scoring: Scoring
) -> Tensor:
    """Adds k and v to the cache first."""
    remember(k, v, keys, values, continuation)
    positions = continuation.positions(q.shape[1])
    seen = torch.arange(int(positions.max()) + 1, device=q.device)
    # What nobody has written may be NaN. Past its end a row reads its last token again, and an idle row reads zeros.
    tokens, idle = _tokens_at(seen.minimum(positions[:, -1:]), continuation), continuation.places[:, NEW] == 0
    k, v = (widen(x.tensor.index_select(0, tokens.flatten())).unflatten(0, tokens.shape) for x in (keys, values))
    k[idle], v[idle] = 0, 0
    blocks = zip(widen(q).split(QUERIES, 1), positions.split(QUERIES, 1), strict=True)
    with torch.autocast(q.device.type, enabled=False):
        return torch.cat([_attend(own, k, v, at[..., None] - seen, scoring) for own, at in blocks], 1).to(q.dtype)


def _attend(q: Tensor, k: Tensor, v: Tensor, distance: Tensor, scoring: Scoring) -> Tensor:
    """`distance` is [rows, queries, keys]. The heads that share a key head stand in the place of more queries."""
    (rows, length, heads, _), kv_heads = q.shape, k.shape[2]
    visible = (distance >= 0) & (distance < (scoring.window or k.shape[1]))
    q, k, v = q.transpose(1, 2).reshape(rows, kv_heads, -1, q.shape[3]), k.transpose(1, 2), v.transpose(1, 2)
    visible = visible.repeat(1, heads // kv_heads, 1)[:, None]
    if scoring.softcap is None and scoring.sinks is None:
        out = F.scaled_dot_product_attention(q, k, v, visible, scale=scoring.scale)
    else:
        scores = q @ k.mT * scoring.scale
        if scoring.softcap is not None:
            scores = torch.tanh(scores / scoring.softcap) * scoring.softcap
        scores = scores.masked_fill(~visible, -torch.inf)
        total = scores.logsumexp(-1, keepdim=True)
        if scoring.sinks is not None:
            total = total.logaddexp(scoring.sinks.repeat_interleave(length).view(kv_heads, -1, 1).to(total))
        out = (scores - total).exp() @ v
    return out.reshape(rows, heads, length, -1).transpose(1, 2)


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, history: Buffer, continuation: Continuation, silu: bool
) -> Tensor:
    inputs, earlier = torch.cat([recalled(history, continuation), x], 1), weight.shape[1] - 1
    last = continuation.places[:, NEW, None] + torch.arange(earlier, device=x.device)
    keep(inputs.take_along_dim(last[..., None], 1), history, continuation)
    return causal_conv1d(inputs, weight, bias, activation="silu" if silu else None)[:, earlier:]


def scan(
    q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor | None, D: Tensor | None, decay: Decay, states: Buffer,
    continuation: Continuation,
) -> Tensor:  # fmt: skip
    """The gated delta rule if there is `b`, and else SSD. Padding neither decays the state nor writes to it."""
    real, state = continuation.is_real(v.shape[1])[..., None], recalled(states, continuation)
    step, A = F.softplus(widen(a) + decay.bias).clamp(*decay.limit) * real, -widen(decay.A_log).exp()
    beta = None if b is None else widen(b).sigmoid() * real
    if v.shape[1] == 1:
        out = scan_step(q, k, v, step, A, beta, D, state)
    elif beta is None:
        out, state = ssd(v, step, A, k, q, D=D, initial_state=state, return_final_state=True)
    else:
        options = {"normalize_qk": True, "initial_state": state.mT.contiguous(), "return_final_state": True}
        out, state = gated_delta_rule(q, k, v, step * A, beta, **options)  # type: ignore[arg-type]
        state = state.mT
    keep(state, states, continuation)
    return out


def scan_step(
    q: Tensor, k: Tensor, v: Tensor, step: Tensor, A: Tensor, beta: Tensor | None, D: Tensor | None, state: Tensor
) -> Tensor:
    """One token, which changes the `state` S [rows, heads, values, keys] in place:

        S ← exp(Δ A) S        S ← S + u kᵀ        out = S q + D v

    SSD writes u = Δ v, and calls q, k and v by the names C, B and x. The delta rule writes u = beta (v - S k).
    """
    q, k = (widen(x[:, 0]).repeat_interleave(v.shape[2] // x.shape[2], 1)[..., None] for x in (q, k))
    value, step = widen(v[:, 0, ..., None]), step[:, 0, :, None, None]
    with torch.autocast(v.device.type, enabled=False):
        state *= (step * A[:, None, None]).exp()
        if beta is None:
            written = step * value
        else:
            q, k = (x * (x.square().sum(2, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
            q, written = q / math.sqrt(q.shape[2]), beta[:, 0, :, None, None] * (value - state @ k)
        out = state.addcmul_(written, k.mT) @ q
    return (out if D is None else out + D[:, None, None] * value)[:, None, ..., 0].to(v.dtype)


def choose(logits: Tensor, draws: Tensor, temperature: float, top_p: float) -> tuple[Tensor, Tensor]:
    probabilities = (widen(logits) / (temperature or 1)).softmax(-1)
    if temperature:
        cumulative = (probabilities if top_p == 1 else _nucleus(probabilities, top_p)).cumsum(-1)
        tokens = torch.searchsorted(cumulative, draws[:, None] * cumulative[:, -1:]).clamp_(max=logits.shape[1] - 1)
    else:
        tokens = logits.argmax(-1, keepdim=True)
    return tokens[:, 0], probabilities.gather(-1, tokens)[:, 0].log()


def _nucleus(probabilities: Tensor, top_p: float) -> Tensor:
    """With 0 for all but the fewest likeliest tokens that reach `top_p`, and any that tie with the last of them."""
    ranked = probabilities.sort(-1, descending=True).values
    last = (ranked.cumsum(-1)[:, :-1] < top_p).sum(-1, keepdim=True)
    return probabilities * (probabilities >= ranked.gather(-1, last))
