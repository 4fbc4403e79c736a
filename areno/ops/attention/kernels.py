"""Launches the attention kernels, with tiles that suit the head size and the card."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from areno.ops import stash
from areno.ops.attention.backward import attention_key_value_gradients, attention_query_gradient
from areno.ops.attention.forward import attention_forward
from areno.ops.attention.tiles import LARGEST_TILE
from areno.ops.attention.trees import Trees, listed
from areno.ops.attention.wide import wide_backward
from areno.ops.backend import ceil_div, has_large_shared_memory
from areno.ops.heads import in_tiles, tile_width
from areno.ops.rebuild import restored, to_save

WIDE = 128
"""Above it a head takes the backward pass of wide.py."""
MOST_COLUMNS = 256
"""Of the output, in one program of the forward pass. Wider values are shared between two, and both find the scores."""
MOST_KEYS_IN_TREES = 64
"""In a tile of the forward pass. A tree's mask takes two more numbers for each key, which would spill registers."""
SHARED_BY = 8
"""So many query heads on one key head are two programs' work. Alone, the first keys' would outlast all the others."""

# Head size -> (queries, keys, warps, stages) of the forward, the query gradient and the key-value gradients.
LARGE_TILES = {
    64: ((64, 128, 4, 2), (64, 64, 4, 2), (128, 64, 4, 2)),
    128: ((64, 64, 4, 3), (64, 64, 4, 2), (64, 64, 4, 2)),
    256: ((128, 64, 8, 2),),
    512: ((64, 32, 4, 3),),
}
LONG_ROW_TILES = {128: ((64, 64, 4, 3), (128, 64, 8, 4), (64, 128, 8, 3))}
SMALL_TILES = {
    64: ((128, 64, 4, 3), (64, 64, 4, 3), (32, 64, 4, 3)),
    128: ((64, 32, 4, 3), (64, 32, 4, 2), (32, 64, 8, 2)),
    256: ((64, 32, 4, 2),),
    512: ((64, 16, 4, 2),),
}
FLOAT32_TILES = {  # whose products run in registers, not on the tensor cores
    **dict.fromkeys((64, 128), ((64, 32, 8, 2), (32, 32, 4, 1), (16, 32, 8, 2))),
    **dict.fromkeys((256, 512), ((16, 16, 4, 1),)),
}


def _tiles(q: Tensor, v: Tensor, is_long: bool = False) -> list[dict[str, int]]:
    table = FLOAT32_TILES if q.dtype == torch.float32 else LARGE_TILES if has_large_shared_memory(q) else SMALL_TILES
    if is_long and table is LARGE_TILES:
        table = table | LONG_ROW_TILES
    tiles = table[tile_width(max(q.shape[3], v.shape[3], 64))]
    return [{"QUERIES": t[0], "KEYS": t[1], "num_warps": t[2], "num_stages": t[3]} for t in tiles]


def _whole_heads(x: Tensor, tokens: int) -> Any:
    return in_tiles(x, tokens, tile_width(x.shape[3]))


class CausalAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, starts: Tensor, ends: Tensor,
        positions: Tensor | None, scale: float, window: int, softcap: float | None,
    ) -> Tensor:  # fmt: skip
        """With `positions`, the documents are trees."""
        q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
        (batch, length, heads, dim), (kv_heads, v_dim) = q.shape, v.shape[2:]
        padded = ceil_div(length, LARGEST_TILE.value) * LARGEST_TILE.value
        ctx.sizes = (length, window, scale, heads, kv_heads, dim, v_dim, softcap)
        ctx.trees = None if positions is None else Trees(ends, positions)
        tile, columns = _tiles(q, v)[0], min(tile_width(v_dim), MOST_COLUMNS)
        if ctx.trees:
            tile["KEYS"] = min(tile["KEYS"], MOST_KEYS_IN_TREES)
        grid = (batch * heads, padded // tile["QUERIES"], ceil_div(v_dim, columns))

        def attend() -> tuple[Tensor, Tensor]:
            out, lse = q.new_empty(batch, length, heads, v_dim), q.new_empty(batch, heads, padded, dtype=torch.float32)
            keys, values = _whole_heads(k, tile["KEYS"]), in_tiles(v, tile["KEYS"], columns)
            tree = listed(ctx.trees, window, tile["QUERIES"], tile["KEYS"], grid[1])
            attention_forward[grid](q, keys, values, starts, sinks, out, lse, tree, *ctx.sizes, columns, **tile)
            return out, lse

        layer = stash.current()
        out, lse = layer.once(attend) if layer and layer.keeps_attention and window >= stash.LONG_ROW else attend()
        ctx.save_for_backward(k, v, sinks, starts, ends, out, lse, *to_save(ctx, q))
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        k, v, sinks, starts, ends, out, lse, *q = ctx.saved_tensors
        length, window, scale, *_, dim, v_dim, softcap = ctx.sizes
        tensors = restored(ctx, q), k, v, starts, ends, out, lse, dout.contiguous(), ctx.trees
        if max(dim, v_dim) > WIDE:
            dq, dk, dv, delta = wide_backward(*tensors, window, scale, softcap)
        else:
            dq, dk, dv, delta = _backward(*tensors, ctx.sizes)
        dsinks = None
        if ctx.needs_input_grad[3]:
            share = torch.exp(sinks[:, None] - lse[..., :length] * math.log(2))
            dsinks = -(share * delta[..., :length]).sum((0, 2)).to(sinks.dtype)
        return dq, dk, dv, dsinks, None, None, None, None, None, None


def _backward(
    q: Tensor, k: Tensor, v: Tensor, starts: Tensor, ends: Tensor, out: Tensor, lse: Tensor, dout: Tensor,
    trees: Trees | None, sizes: tuple[Any, ...],
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """(dq, dk, dv, delta)"""
    (batch, length, heads, _), kv_heads, window = q.shape, k.shape[2], sizes[1]
    _, query_tile, key_tile = _tiles(q, v, is_long=trees is None and window > 2 * stash.LONG_ROW)
    parts = 1 if heads // kv_heads % SHARED_BY else 2
    dq, delta = torch.empty_like(q), torch.empty_like(lse)
    dk, dv = (x.new_empty(batch, length, kv_heads, parts, x.shape[3]) for x in (k, v))
    keys, values = _whole_heads(k, query_tile["KEYS"]), _whole_heads(v, query_tile["KEYS"])
    grid = (batch * heads, lse.shape[2] // query_tile["QUERIES"])
    tree = listed(trees, window, query_tile["QUERIES"], query_tile["KEYS"], grid[1])
    attention_query_gradient[grid](q, keys, values, starts, out, lse, dout, delta, dq, tree, *sizes, **query_tile)
    queries, upstream = _whole_heads(q, key_tile["QUERIES"]), _whole_heads(dout, key_tile["QUERIES"])
    grid = (batch * kv_heads * parts, ceil_div(length, key_tile["KEYS"]))
    tree = listed(trees, window, key_tile["QUERIES"], key_tile["KEYS"], grid[1], for_keys=True)
    attention_key_value_gradients[grid](
        queries, k, v, ends, lse, upstream, delta, dk, dv, tree, *sizes, kv_heads * parts, **key_tile
    )
    dk, dv = (x.sum(3) if parts > 1 else x[:, :, :, 0] for x in (dk, dv))
    return dq, dk, dv, delta
