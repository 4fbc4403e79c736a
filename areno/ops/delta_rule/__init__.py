"""The gated delta rule (Yang, Kautz and Hatamizadeh, 2024): the linear attention of Qwen3-Next and Qwen3.5.

Letters: b batch, l length, h heads, hk key heads, dk and dv the sizes of a key and a value.
"""

from typing import Any

from torch import Tensor

from areno.ops.backend import use_triton_products
from areno.ops.checks import INTEGERS, check
from areno.ops.delta_rule import reference

LARGEST_HEAD = 128
"""Of keys and of values, for the kernels. Wider heads take the PyTorch path."""


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    scale: float | None = None,
    normalize_qk: bool = False,
    seq_idx: Tensor | None = None,
    initial_state: Tensor | None = None,
    return_final_state: bool = False,
) -> Any:
    """For every head, which takes q and k from key head i // (h / hk),

        q, k ← x / sqrt(Σ x² + 1e-6)                   if normalize_qk
        S'   = exp(g_t) S_(t-1)                        S is [dk, dv], and g must not be positive
        S_t  = S' + k_t (beta_t (v_t - S'ᵀ k_t))ᵀ
        o_t  = scale · S_tᵀ q_t                        scale is 1 / sqrt(dk) by default

    q and k are [b, l, hk, dk] and v is [b, l, h, dv], all of one dtype. g and beta are [b, l, h].
    S starts as `initial_state` [b, h, dk, dv], and anew from 0 wherever `seq_idx` [b, l] changes.

    Returns o, like v; with `return_final_state`, (o, the last S), and that in float32 at least.
    """
    check("q", q, ("batch", "length", "key heads", "key size"))
    (b, length, key_heads, dk), device = q.shape, q.device
    check("k", k, q.shape, dtypes=(q.dtype,), device=device)
    check("v", v, (b, length, "heads", "value size"), dtypes=(q.dtype,), device=device)
    h, dv = v.shape[2:]
    if key_heads == 0 or h % key_heads:
        raise ValueError(f"q: expected a number of heads that divides the {h} heads of v, got {key_heads}")
    check("g", g, (b, length, h), device=device)
    check("beta", beta, (b, length, h), device=device)
    check("seq_idx", seq_idx, (b, length), dtypes=INTEGERS, device=device)
    check("initial_state", initial_state, (b, h, dk, dv), device=device)

    options = reference.Options(max(dk, 1) ** -0.5 if scale is None else scale, normalize_qk)
    if use_triton_products(q) and q.numel() and v.numel() and max(dk, dv) <= LARGEST_HEAD:
        from areno.ops.delta_rule.fused import fused_delta_rule

        o, final = fused_delta_rule(q, k, v, g, beta, initial_state, seq_idx, options, return_final_state)
    else:
        o, final = reference.gated_delta_rule(q, k, v, g, beta, initial_state, seq_idx, options)
    return (o, final) if return_final_state else o
