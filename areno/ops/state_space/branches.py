"""`ssd` in a row of trees, laid out in tiles (`areno.ops.branches`).

The scan is linear in the state, and a head's decay is one number. So `ssd` takes each tile as a document of its own,
and three batched products add what the state that enters the tile contributes:

    left[c]     = Σ_j until[j] Δ_j x_j B_jᵀ                        what the tokens of tile c leave in the state
    entering[c] = Σ decay(from a to c) left[a]                     over the tiles a that lead up to c
    y_i        += since[i] entering[c] C_i

The second is quadratic in the number of tiles, with a 4,096th of attention's pairs.
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from areno.ops.backend import widen
from areno.ops.branches import Tiles
from areno.ops.state_space import ssd


def ssd_along_branches(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, tiles: Tiles, *,
    D: Tensor | None, dt_bias: Tensor, dt_limit: tuple[float, float],
) -> Tensor:  # fmt: skip
    """As `ssd` with `dt_softplus`, on one row of slots. Those without a token leave the state as it is."""
    delta = F.softplus(widen(dt) + dt_bias).clamp(*dt_limit) * tiles.own
    tile_of_slot = torch.arange(x.shape[1], dtype=torch.int32, device=x.device)[None] // tiles.size
    inside = ssd(x, delta, A, B, C, D=D, seq_idx=tile_of_slot)
    # The states of all the tiles are several times as large as x, so the backward pass finds them again.
    return checkpoint(
        _with_entering, inside, x, delta, A, B, C, tiles.ends, use_reentrant=False, preserve_rng_state=False
    )


def _with_entering(inside: Tensor, x: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, ends: Tensor) -> Tensor:
    """Letters are as in reference.py, with a and c for tiles."""
    dtype, groups = torch.float32 if x.dtype == torch.float16 else x.dtype, B.shape[2]  # a state outgrows float16
    values, delta, B, C = (t[0].unflatten(0, (len(ends), -1)) for t in (x, delta, B.to(dtype), C.to(dtype)))
    with torch.autocast(x.device.type, enabled=False):
        levels = (delta * A).cumsum(1)
        writes = ((levels[:, -1:] - levels).exp() * delta).to(dtype)
        left = torch.einsum("ajgrp,ajgn->agrpn", (values * writes[..., None]).unflatten(2, (groups, -1)), B)
        decays = _decays(levels[:, -1], ends).to(dtype).unflatten(0, (groups, -1))
        entering = torch.einsum("grca,agrpn->cgrpn", decays, left)
        read = torch.einsum("cign,cgrpn->cigrp", C, entering).reshape(x.shape)
        return inside.addcmul(read, levels.exp().to(dtype).reshape(*x.shape[:3], 1)).to(x.dtype)


def _decays(through: Tensor, ends: Tensor) -> Tensor:
    """[h, c, a] from each tile's whole level [c, h]: the decay over the tiles between, or 0 if a does not lead up to c.

    Each entry sums its own terms. A difference of running sums would lose a small level that follows a large one.
    """
    tile = torch.arange(len(ends), device=ends.device)
    leads_up = (tile < tile[:, None]) & (tile[:, None] < ends)
    terms = F.pad((through.T[:, None] * leads_up)[..., 1:], (0, 1))
    return terms.flip(2).cumsum(2).flip(2).exp() * leads_up
