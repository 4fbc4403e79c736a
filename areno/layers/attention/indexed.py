"""Qwen 4's sparse attention, in which an indexer limits each query to its best blocks of keys.

A document is cut into blocks of `compress_ratio` tokens, and the mean of a block's index keys stands for it:

    score[t, block] = Σ over the indexer's heads h of relu(q[t, h] · key[block])

Token t sees the best of the blocks that are complete by then, up to `token_budget` tokens, and the unfinished block.
No shape depends on the borders or the scores, so the host never waits.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from areno.layers.attention.roles import RotaryAttention, attend
from areno.layers.linear import project
from areno.layers.role import stock
from areno.ops.attention.documents import Documents
from areno.ops.rotary import rope

QUERIES = 1024
"""At a time. It bounds the indexer's scores, and spares the keys that none of these queries can see."""


@dataclass(frozen=True)
class IndexedAttention(RotaryAttention):
    """Where every document fits the budget, the indexer would choose all keys, and this is plain attention."""

    name = "indexed attention"

    def longest_continued(self, module: Any) -> float:
        """The cache has no keys for the indexer."""
        return min(super().longest_continued(module), _longest_plain(module.indexer))

    def forward(self, module: Any, *args: Any, **kwargs: Any) -> Any:
        if "documents" not in kwargs:  # the indexer's masks differ from one release of transformers to the next
            return stock(module)(*args, **kwargs)
        return super().forward(module, *args, **kwargs)

    def longest_shared(self, module: Any) -> float:
        """The indexer's blocks are runs of neighbouring tokens, which a fork would break."""
        return _longest_plain(module.indexer)

    def function(self, module: Any, hidden: Tensor, tables: Any, kwargs: dict[str, Any]) -> Callable[..., Any]:
        documents, length = kwargs["documents"], hidden.shape[1]
        longest = length if documents is None else min(length, documents.longest or length)
        if longest <= _longest_plain(module.indexer):
            return attend
        return partial(_attend_to_the_best, index=_index(module.indexer, hidden, tables), longest=longest)


def _longest_plain(indexer: Any) -> int:
    return int(indexer.token_budget + indexer.compress_ratio - 1)


@torch.no_grad()
def _index(indexer: Any, hidden: Tensor, tables: Any) -> tuple[Tensor, Tensor]:
    """The queries [batch, length, heads, dim], and [batch, length, dim] the key of a block that began at each token."""
    heads = project(hidden, indexer.index_qk_proj).unflatten(-1, (-1, indexer.index_head_dim))
    q, k = heads.split([indexer.index_n_heads, 1], -2)
    size = indexer.compress_ratio
    means = F.pad(k.float(), (0, 0, 0, 0, 0, size - 1)).unfold(1, size, 1).mean(-1).to(k.dtype)
    return rope(indexer.q_layernorm(q), *tables), rope(indexer.k_layernorm(means), *tables)[:, :, 0]


def _attend_to_the_best(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, *, documents: Documents | None,
    index: tuple[Tensor, Tensor], longest: int, scaling: float, dropout: float, **_: Any,
) -> tuple[Tensor, None]:  # fmt: skip
    """An attention function as transformers spells them, on [batch, heads, length, dim]."""
    batch, heads, length = query.shape[:3]
    starts = query.new_zeros(batch, length, dtype=torch.int32) if documents is None else documents.starts
    # The only one of SDPA's kernels that takes a mask on every GPU wants as many key heads as query heads.
    key, value = (x.repeat_interleave(heads // x.shape[1], 1) for x in (key, value))
    pieces = []
    for first, queries in zip(range(0, length, QUERIES), query.split(QUERIES, 2), strict=True):
        own, seen = slice(first, first + QUERIES), slice(max(first - longest + 1, 0), first + QUERIES)
        visible = _visible(module.indexer, index[0][:, own], index[1][:, seen], starts[:, seen] - seen.start)
        keys, values = key[:, :, seen], value[:, :, seen]
        pieces.append(F.scaled_dot_product_attention(queries, keys, values, visible[:, None], dropout, scale=scaling))
    return torch.cat([piece.transpose(1, 2) for piece in pieces], 1), None


def _visible(indexer: Any, q: Tensor, k: Tensor, starts: Tensor) -> Tensor:
    """[batch, queries, keys]. The last key is the last query's own, and `starts` counts from the first key."""
    size, count = indexer.compress_ratio, q.shape[1]
    key = torch.arange(k.shape[1], device=k.device)
    query, query_start = key[-count:, None], starts[:, -count:, None]
    block_start = key - (key - starts) % size
    in_one_document = F.pad(starts, (0, size - 1), value=len(key))[:, size - 1 :] == starts
    opens_block = (block_start == key) & in_one_document

    # The complete blocks in order, and behind them other tokens, up to the most blocks that there could be.
    blocks = (~opens_block).byte().argsort(stable=True)[:, : len(key) // size]
    with torch.autocast(q.device.type, enabled=False):
        scores = torch.einsum("bqhd,bkd->bqhk", q.float(), k.take_along_dim(blocks[..., None], 1).float())
    eligible = opens_block.gather(1, blocks)[:, None] & (blocks[:, None] >= query_start)
    eligible &= blocks[:, None] + size - 1 <= query
    scores = scores.relu_().sum(2).masked_fill_(~eligible, -1)
    # Many scores are 0. `topk` would break their ties by where the document lies in the row.
    best = scores.argsort(stable=True, descending=True)[..., : indexer.token_budget // size]
    chosen = torch.zeros_like(eligible).scatter_(2, best, True)

    block_of_key = (opens_block.cumsum(1) - 1).clamp(min=0)[:, None].expand(-1, count, -1)
    unfinished = block_start[:, None] + size - 1 > query
    return (key >= query_start) & (key <= query) & (unfinished | chosen.gather(2, block_of_key))
