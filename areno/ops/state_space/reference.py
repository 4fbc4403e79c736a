"""SSD in plain PyTorch, as the four stages of the chunked algorithm. Time and memory are linear in the length.

Letters: b batch, c chunks, i and j tokens of a chunk, g groups, r heads of a group, h = g·r, p head size, n state size.
`documents` [b, c, i] counts the documents that have begun since the start of each chunk.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from areno.ops.backend import ceil_div, widen
from areno.ops.state_space.arguments import Steps

CHUNK = 64


def _chunked(x: Tensor, size: int) -> Tensor:
    """[b, l, ...] as [b, c, size, ...], padded with zeros."""
    padding = (0, 0) * (x.ndim - 2) + (0, -x.shape[1] % size)
    return F.pad(x, padding).unflatten(1, (ceil_div(x.shape[1], size), size))


def _by_group(x: Tensor, dim: int, groups: int) -> Tensor:
    return x.unflatten(dim, (groups, x.shape[dim] // groups))


def _product(formula: str, left: Tensor, right: Tensor) -> Tensor:
    with torch.autocast(left.device.type, enabled=False):
        return torch.einsum(formula, left, right.to(left.dtype))


def _exp_where(linked: Tensor, gap: Tensor) -> Tensor:
    """Masks first: the exponential of a masked gap may overflow, and its gradient would be NaN."""
    return gap.masked_fill(~linked, -torch.inf).exp()


def chunk_cumsum(dt: Tensor, A: Tensor, bias: Tensor | None, size: int, steps: Steps) -> tuple[Tensor, Tensor]:
    delta = widen(dt) if bias is None else widen(dt) + widen(bias)
    delta = (F.softplus(delta) if steps.softplus else delta).clamp(steps.low, steps.high)
    delta = _chunked(delta, size).permute(0, 3, 1, 2)
    return delta, (delta * widen(A)[:, None, None]).cumsum(-1)


def chunk_state(x: Tensor, B: Tensor, delta: Tensor, levels: Tensor, documents: Tensor | None = None) -> Tensor:
    size, groups = delta.shape[-1], B.shape[2]
    weights = (levels[..., -1:] - levels).exp() * delta
    if documents is not None:
        weights = weights * (documents == documents[..., -1:])[:, None]
    written = _chunked(widen(x), size) * weights.permute(0, 2, 3, 1)[..., None]
    return _product("bcjgrp,bcjgn->bcgrpn", _by_group(written, 3, groups), _chunked(widen(B), size)).flatten(2, 3)


def state_passing(states: Tensor, levels: Tensor) -> Tensor:
    return _borders(states, levels, None, None)[:, :-1]


def _borders(states: Tensor, levels: Tensor, initial: Tensor | None, documents: Tensor | None) -> Tensor:
    """The state at each of the c + 1 borders."""
    through = levels[..., -1].exp()
    if documents is not None:
        through = through * (documents[..., -1] == 0)[:, None]
    states = widen(states)
    borders = [states.new_zeros(states.shape[0], *states.shape[2:]) if initial is None else initial.to(states.dtype)]
    for own, kept in zip(states.unbind(1), through.unbind(2), strict=True):
        borders.append(torch.addcmul(own, borders[-1], kept[..., None, None]))
    return torch.stack(borders, 1)


def chunk_scan(
    x: Tensor,
    states: Tensor,
    C: Tensor,
    levels: Tensor,
    D: Tensor | None,
    B: Tensor,
    delta: Tensor,
    documents: Tensor | None = None,
) -> Tensor:
    size, groups, wide = delta.shape[-1], B.shape[2], widen(x)
    queries, keys = _chunked(widen(C), size), _chunked(widen(B), size)
    linked = torch.ones(size, size, dtype=torch.bool, device=x.device).tril()
    since = levels.exp()
    if documents is not None:
        linked = linked & (documents[..., :, None] == documents[..., None, :])[:, None]
        since = since * (documents == 0)[:, None]

    decays = _by_group(_exp_where(linked, levels[..., :, None] - levels[..., None, :]), 1, groups)
    weights = decays * _product("bcign,bcjgn->bgcij", queries, keys)[:, :, None]
    values = _by_group(_chunked(wide, size) * delta.permute(0, 2, 3, 1)[..., None], 3, groups)
    inside = _product("bgrcij,bcjgrp->bcigrp", weights, values).flatten(3, 4)
    entered = _product("bcign,bcgrpn->bcigrp", queries, _by_group(widen(states), 2, groups)).flatten(3, 4)
    y = (inside + entered * since.permute(0, 2, 3, 1)[..., None]).flatten(1, 2)[:, : x.shape[1]]
    return (y if D is None else y + widen(D)[:, None] * wide).to(x.dtype)


def ssd(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    bias: Tensor | None,
    initial: Tensor | None,
    seq_idx: Tensor | None,
    steps: Steps,
) -> tuple[Tensor, Tensor]:
    """y and the final state."""
    size = max(min(CHUNK, x.shape[1]), 1)
    documents = None
    if seq_idx is not None:
        starts = seq_idx != torch.cat([seq_idx[:, :1], seq_idx[:, :-1]], 1)
        documents = _chunked(starts.int(), size).cumsum(-1)
    delta, levels = chunk_cumsum(dt.to(torch.promote_types(dt.dtype, x.dtype)), A, bias, size, steps)
    borders = _borders(chunk_state(x, B, delta, levels, documents), levels, initial, documents)
    return chunk_scan(x, borders[:, :-1], C, levels, D, B, delta, documents), borders[:, -1]
