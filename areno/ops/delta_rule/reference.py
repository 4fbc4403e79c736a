"""The gated delta rule in plain PyTorch, a chunk of tokens at a time. The kernels use the same formulas.

Call u_t = beta_t (v_t - S'ᵀ k_t) a token's update. Inside a chunk, each update depends on the state S that enters the
chunk and on the updates before it. With Γ[i, j] the decay from token j to token i, and `since`, `until` and `through`
the decays from the chunk's start, to its end and over all of it:

    A = (I + diag(beta) tril(K Kᵀ ⊙ Γ, -1))⁻¹ diag(beta)
    U = A (V - since ⊙ K S)
    O = since ⊙ Q S + tril(Q Kᵀ ⊙ Γ) U
    S ← through · S + Kᵀ (until ⊙ U)

A decay across a document border is 0.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from areno.ops.backend import widen
from areno.ops.branches import Tiles

CHUNK = 64
NORM_EPS = 1e-6
LOWEST_G = -100.0
"""exp(g) is nothing below it. The bound keeps an infinite g from becoming inf - inf in a difference of running sums."""


class Options(NamedTuple):
    scale: float
    normalize_qk: bool


def gated_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor,
    initial: Tensor | None, seq_idx: Tensor | None, options: Options, tiles: Tiles | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """(o, the last state). With `tiles`, each of which is a chunk, the host has to read where they fork."""
    (b, length, h, dv), dtype = v.shape, v.dtype
    with torch.autocast(v.device.type, enabled=False):
        q, k, v = widen(q), widen(k), widen(v)
        if options.normalize_qk:
            q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + NORM_EPS) for x in (q, k))
        q, k = (x.repeat_interleave(h // x.shape[2], 2) for x in (q * options.scale, k))
        starts = torch.zeros(b, length, dtype=torch.bool, device=v.device)
        if seq_idx is not None:
            starts[:, 1:] = seq_idx[:, 1:] != seq_idx[:, :-1]
        g = g.to(v.dtype).clamp_min(LOWEST_G).masked_fill(starts[..., None], 0)
        q, k, v, g, beta = map(_in_chunks, (q, k, v, g[..., None], beta.to(v.dtype)[..., None]))

        pairs, since, until, through = _decays(g, _in_chunks(starts[..., None, None]))
        system = beta * (k @ k.mT * pairs)  # the solver reads only what lies below the diagonal
        solved = torch.linalg.solve_triangular(
            system, beta * torch.cat([v, since * k], -1), upper=False, unitriangular=True
        )
        values, reads = solved.split([dv, k.shape[-1]], -1)

        state = v.new_zeros(b, h, k.shape[-1], dv) if initial is None else initial.to(v.dtype)
        states, updates, left = [], [], {-1: state}
        parents = tiles.parents.tolist() if tiles else range(-1, len(values) - 1)
        for parent, value, read, write, kept in zip(parents, values, reads, (until * k).mT, through, strict=True):
            states.append(left[parent])
            updates.append(value - read @ states[-1])
            left[len(states) - 1] = state = kept * states[-1] + write @ updates[-1]
        o = since * q @ torch.stack(states) + (q @ k.mT * pairs) @ torch.stack(updates)
    return o.permute(1, 0, 3, 2, 4).flatten(1, 2)[:, :length].to(dtype), state


def _in_chunks(x: Tensor) -> Tensor:
    """[b, l, h, d] as [chunks, b, h, CHUNK, d]. The zeros that fill the last chunk leave the state as it is."""
    chunks = max(-(-x.shape[1] // CHUNK), 1)
    x = F.pad(x, (0, 0, 0, 0, 0, chunks * CHUNK - x.shape[1]))
    return x.unflatten(1, (chunks, CHUNK)).permute(1, 0, 3, 2, 4).contiguous()


def _decays(g: Tensor, starts: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Γ, since, until and through, from columns [..., CHUNK, 1]."""
    documents = starts.cumsum(-2)
    # Each entry sums its own terms. A difference of running sums would lose a small g that follows a large one.
    pairs = g.expand(*g.shape[:-1], CHUNK).tril(-1).cumsum(-2).exp() * (documents == documents.mT).tril()
    since = g.cumsum(-2).exp() * (documents == 0)
    return pairs, since, pairs[..., -1:, :].mT, since[..., -1:, :]
