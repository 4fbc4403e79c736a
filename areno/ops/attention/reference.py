"""Causal attention in PyTorch, in memory that is linear in the length. A T4, a CPU and Windows train with it.

The host reads where the documents begin, and each goes to PyTorch's SDPA by itself. So no time is spent on pairs of
tokens from different documents, but a CUDA graph cannot record it.
"""

from contextlib import nullcontext
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from areno.ops.attention.documents import Documents
from areno.ops.backend import widen
from areno.ops.card import Card

BLOCK = 512
"""Queries at a time, where a mask or the scores have to be written out."""
GPU_SPAN, CPU_SPAN = 256, 0
"""Neighbouring documents of up to so many tokens in all share a call, under a mask. On a GPU a launch costs more."""
ANY_LENGTH = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""All but cuDNN's kernel, which is prepared anew for each length."""
_HAS_FLASH = torch.backends.cuda.is_flash_attention_available()


class Options(NamedTuple):
    scale: float
    window: int | None
    softcap: float | None
    sinks: Tensor | None
    dropout: float


def causal_attention(
    q: Tensor, k: Tensor, v: Tensor, documents: Documents | None, scale: float,
    window: int | None = None, softcap: float | None = None, sinks: Tensor | None = None, dropout: float = 0.0,
) -> Tensor:  # fmt: skip
    options = Options(scale, window, softcap, sinks, dropout)
    if documents is None or q.numel() == 0:
        return _attend(q, k, v, None, options)
    if documents.branches:
        return _along_branches(q, k, v, documents.branches.positions[0].cpu(), options)
    places = (torch.arange(q.shape[1], device=q.device) - documents.starts).flatten()
    spans = _spans(places, GPU_SPAN if q.is_cuda else CPU_SPAN)
    sizes = [sum(lengths) for lengths in spans]
    pieces = zip(*(x.flatten(0, 1)[None].split(sizes, 1) for x in (q, k, v)), places.split(sizes), spans, strict=True)
    with sdpa_kernel(ANY_LENGTH) if q.is_cuda else nullcontext():
        out = [_attend(q, k, v, own if len(lengths) > 1 else None, options) for q, k, v, own, lengths in pieces]
    return torch.cat(out, 1).reshape(*q.shape[:-1], -1)


def _along_branches(q: Tensor, k: Tensor, v: Tensor, positions: Tensor, options: Options) -> Tensor:
    """Where the positions go on by one, each token follows the one before it. Such a stretch gets a call.

    Its keys follow those that lead up to it, which open the keys of the call before. The backward pass joins them
    again, so that no copy of a trunk is kept for each branch.
    """
    firsts = (positions.diff(prepend=positions[:1]) != 1).nonzero()[:, 0]
    sizes = firsts.diff(append=torch.tensor([len(positions)])).tolist()
    out: list[Tensor] = []
    path: list[tuple[int, Tensor, Tensor]] = []  # the position, keys and values of each stretch on the way here
    for fork, queries, *own in zip(positions[firsts].tolist(), *(x.split(sizes, 1) for x in (q, k, v)), strict=True):
        path = [(at, keys[:, : fork - at], values[:, : fork - at]) for at, keys, values in path if at < fork]
        path.append((fork, own[0], own[1]))
        attend = partial(_attend_to_pieces, options)
        _, keys, values = zip(*path, strict=True)
        out.append(checkpoint(attend, queries, *keys, *values, use_reentrant=False) if fork else attend(queries, *own))
    return torch.cat(out, 1)


def _attend_to_pieces(options: Options, q: Tensor, *pieces: Tensor) -> Tensor:
    """The first half of them are keys, and the second values."""
    k, v = torch.cat(pieces[: len(pieces) // 2], 1), torch.cat(pieces[len(pieces) // 2 :], 1)
    with sdpa_kernel(ANY_LENGTH) if q.is_cuda else nullcontext():
        return _attend(q, k, v, None, options)


def _spans(places: Tensor, most: int) -> list[list[int]]:
    """The lengths of the documents in each call, from each token's place in its document."""
    spans: list[list[int]] = []
    for start, end in pairwise([*(places.cpu() == 0).nonzero()[:, 0].tolist(), len(places)]):
        if not spans or sum(spans[-1]) + end - start > most:
            spans.append([])
        spans[-1].append(end - start)
    return spans


def _attend(q: Tensor, k: Tensor, v: Tensor, places: Tensor | None, options: Options) -> Tensor:
    """`places` [length] is None where each row is one document. Further keys than queries come before them."""
    length, earlier, reach = q.shape[1], k.shape[1] - q.shape[1], options.window or k.shape[1]
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    suits_sdpa = options.softcap is None and options.sinks is None
    if not length or (suits_sdpa and places is None and not earlier and length <= reach):
        return _sdpa(q, k, v, None, options).transpose(1, 2)
    blocks = []
    for start, queries in zip(range(0, length, BLOCK), q.split(BLOCK, 2), strict=True):
        seen = slice(max(earlier + start - reach + 1, 0), earlier + start + BLOCK)
        keys, values, own = k[:, :, seen], v[:, :, seen], None if places is None else places[start : start + BLOCK]
        if suits_sdpa:
            blocks.append(_sdpa(queries, keys, values, _visible(queries, keys, own, options.window), options))
        else:
            blocks.append(checkpoint(_by_scores, queries, keys, values, own, options, use_reentrant=False))
    return torch.cat(blocks, 2).transpose(1, 2)


def _visible(q: Tensor, k: Tensor, places: Tensor | None, window: int | None) -> Tensor:
    """[queries, keys], from [batch, heads, length, dim]. The last key is the last query's own."""
    index = torch.arange(k.shape[2], device=q.device)
    distance = index[-q.shape[2] :, None] - index
    visible = (distance >= 0) & (distance < (window or len(index)))
    return visible if places is None else visible & (distance <= places[:, None])


def _sdpa(q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None, options: Options) -> Tensor:
    """Without a mask it is causal."""
    group, causal = q.shape[1] // k.shape[1], visible is None
    if group > 1 and not _shares_heads(k, v, causal):
        k, v, group = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1), 1
    return F.scaled_dot_product_attention(
        q, k, v, visible, options.dropout, causal, scale=options.scale, enable_gqa=group > 1
    )


def _shares_heads(k: Tensor, v: Tensor, causal: bool) -> bool:
    """Whether SDPA can take fewer key heads than query heads, and still not write out all the scores.

    On a GPU that takes FlashAttention. The memory-efficient kernel serves everywhere else, once the heads are repeated.
    torch's own `can_use_flash_attention` would break the graph of `torch.compile`.
    """
    if not k.is_cuda:
        return True
    suits_flash = causal and k.element_size() == 2 and k.shape == v.shape and k.shape[3] <= 256
    return suits_flash and _HAS_FLASH and Card.of(k.device).runs_products


def _by_scores(q: Tensor, k: Tensor, v: Tensor, places: Tensor | None, options: Options) -> Tensor:
    """For a soft cap or sinks, which SDPA lacks. The backward pass finds the scores again, so that none are kept."""
    group = q.shape[1] // k.shape[1]
    scores = widen(q) @ widen(k).repeat_interleave(group, 1).mT * options.scale
    if options.softcap is not None:
        scores = torch.tanh(scores / options.softcap) * options.softcap
    scores = widen(scores).masked_fill(~_visible(q, k, places, options.window), -torch.inf)
    if options.sinks is not None:
        scores = torch.cat([scores, options.sinks[:, None, None].expand(*scores.shape[:-1], 1)], -1)
    weights = F.dropout(scores.softmax(-1)[..., : k.shape[2]], options.dropout)
    return (weights @ widen(v).repeat_interleave(group, 1)).to(q.dtype)
