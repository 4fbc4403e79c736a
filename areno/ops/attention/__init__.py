"""Causal attention that stops at document borders."""

import torch
from torch import Tensor

from areno.ops.attention import reference
from areno.ops.attention.documents import Documents
from areno.ops.attention.long_row import attend_in_pytorch
from areno.ops.backend import use_triton_products
from areno.ops.checks import check

LARGEST_HEAD = 512


def causal_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    documents: Documents | None,
    *,
    scale: float,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """q is [batch, length, heads, dim]; k and v have a divisor of its heads, and v may have another dim.

    Without `documents` each row is one. `window` counts the token itself. `sinks` [heads] are scores that join the
    softmax and carry no value. In a document that is a tree, a token sees those that lead up to it.
    """
    check("q", q, ("batch", "length", "heads", "dim"))
    check("k", k, (*q.shape[:2], "kv_heads", q.shape[3]), dtypes=[q.dtype], device=q.device)
    check("v", v, (*k.shape[:3], "dim"), dtypes=[q.dtype], device=q.device)
    check("sinks", sinks, q.shape[2:3], device=q.device)
    if documents is not None:
        check("documents", documents.starts, q.shape[:2], dtypes=[torch.int32], device=q.device)
    if q.shape[2] % k.shape[2]:
        raise ValueError(f"k: expected a number of heads that divides {q.shape[2]}, got {k.shape[2]}")
    # On whole rows in half precision, PyTorch's own kernels (cuDNN's, on an H100) are the fastest, where it has one.
    plain = softcap is None and sinks is None and (window is None or q.shape[1] <= window)
    widest = max(q.shape[3], v.shape[3])
    unusual = dropout > 0 or widest > LARGEST_HEAD or not q.numel()
    suits_sdpa = plain and q.dtype != torch.float32 and widest <= 256 and v.shape == k.shape
    if suits_sdpa and not unusual and documents is not None and documents.is_one_long:
        return attend_in_pytorch(q, k, v, scale)
    if not use_triton_products(q) or unusual or (suits_sdpa and documents is None):
        return reference.causal_attention(q, k, v, documents, scale, window, softcap, sinks, dropout)
    from areno.ops.attention.kernels import CausalAttention

    if documents is None:
        documents = Documents.from_positions(torch.arange(q.shape[1], device=q.device).expand(q.shape[:2]))
    window = min(window or q.shape[1], documents.longest or q.shape[1])
    positions = documents.branches.positions if documents.branches else None
    return CausalAttention.apply(q, k, v, sinks, documents.starts, documents.ends, positions, scale, window, softcap)
