"""Rotary position embedding in plain PyTorch."""

from typing import NamedTuple

import torch
from torch import Tensor

from areno.ops.backend import widen
from areno.ops.norm.reference import rms_norm


class HeadNorm(NamedTuple):
    """The RMS norms of each query head and each key head. The weights are [dim]."""

    query: Tensor
    key: Tensor
    eps: float
    offset: float
    values: bool = False
    """Whether each value head is normalised too, without a weight."""


class Heads(NamedTuple):
    """Each is [..., heads, dim]."""

    q: Tensor
    k: Tensor
    v: Tensor
    gate: Tensor | None


def split_heads(qkv: Tensor, kv_heads: int, gated: bool) -> Heads:
    q, k, v = qkv.split([qkv.shape[-2] - 2 * kv_heads, kv_heads, kv_heads], -2)
    return Heads(q[..., ::2, :], k, v, q[..., 1::2, :]) if gated else Heads(q, k, v, None)


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half = cos.shape[-1] // 2
    low, high, rest = widen(x).split([half, half, x.shape[-1] - 2 * half], -1)
    (cos_low, cos_high), (sin_low, sin_high) = (table.unsqueeze(-2).split(half, -1) for table in (cos, sin))
    return torch.cat([low * cos_low - high * sin_low, high * cos_high + low * sin_high, rest], -1).to(x.dtype)


def split_and_rope(qkv: Tensor, cos: Tensor, sin: Tensor, kv_heads: int, norm: HeadNorm | None, gated: bool) -> Heads:
    q, k, v, gate = split_heads(qkv, kv_heads, gated)
    if norm is not None:
        q, k = (rms_norm(widen(x), weight, norm.eps, norm.offset) for x, weight in ((q, norm.query), (k, norm.key)))
        v = rms_norm(v, v.new_ones(()), norm.eps, 0.0) if norm.values else v
    return Heads(rope(q, cos, sin).to(v.dtype), rope(k, cos, sin).to(v.dtype), v, gate)
