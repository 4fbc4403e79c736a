"""Launches the attention kernels, with tiles that suit the head size and the card."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from areno.ops.attention.backward import attention_key_value_gradients, attention_query_gradient
from areno.ops.attention.forward import attention_forward
from areno.ops.attention.tiles import LARGEST_TILE, in_tiles
from areno.ops.backend import ceil_div, has_large_shared_memory, power_of_two

# Bytes in a head -> (queries, keys, warps, stages) of the forward, the query gradient and the key-value gradients.
LARGE_TILES = {
    128: ((64, 128, 4, 2), (64, 64, 4, 2), (128, 64, 4, 2)),
    256: ((64, 64, 4, 3), (64, 64, 4, 2), (64, 64, 4, 2)),
}
SMALL_TILES = {
    128: ((128, 64, 4, 3), (64, 64, 4, 3), (32, 64, 4, 3)),
    256: ((64, 32, 4, 3), (64, 32, 4, 2), (32, 64, 8, 2)),
    512: ((64, 32, 8, 2), (32, 32, 4, 1), (16, 32, 8, 2)),
    1024: ((16, 16, 4, 1), (16, 16, 4, 1), (16, 16, 8, 1)),
}


def _tiles(q: Tensor) -> list[dict[str, int]]:
    size = max(power_of_two(q.shape[-1]) * 2, 128)
    if q.dtype == torch.float32:  # whose products run in registers, not on the tensor cores
        tiles = SMALL_TILES[512 if size <= 256 else 1024]
    else:
        tiles = LARGE_TILES[size] if size in LARGE_TILES and has_large_shared_memory(q) else SMALL_TILES[size]
    return [{"QUERIES": t[0], "KEYS": t[1], "num_warps": t[2], "num_stages": t[3]} for t in tiles]


class CausalAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, starts: Tensor, ends: Tensor,
        scale: float, window: int | None, softcap: float | None,
    ) -> Tensor:  # fmt: skip
        q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
        batch, length, heads, dim = q.shape
        padded = ceil_div(length, LARGEST_TILE.value) * LARGEST_TILE.value
        out, lse = torch.empty_like(q), q.new_empty(batch, heads, padded, dtype=torch.float32)
        ctx.sizes, tile = (length, window or length, scale, heads, k.shape[2], dim, softcap), _tiles(q)[0]
        grid = (batch * heads, padded // tile["QUERIES"])
        keys, values = in_tiles(k, tile["KEYS"]), in_tiles(v, tile["KEYS"])
        attention_forward[grid](q, keys, values, starts, sinks, out, lse, *ctx.sizes, **tile)
        ctx.save_for_backward(q, k, v, sinks, starts, ends, out, lse)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, sinks, starts, ends, out, lse = ctx.saved_tensors
        batch, length, heads, _ = q.shape
        dq, dk, dv, delta = (torch.empty_like(x) for x in (q, k, v, lse))
        dout, (_, query_tile, key_tile) = dout.contiguous(), _tiles(q)
        keys, values = in_tiles(k, query_tile["KEYS"]), in_tiles(v, query_tile["KEYS"])
        grid = (batch * heads, lse.shape[2] // query_tile["QUERIES"])
        attention_query_gradient[grid](q, keys, values, starts, out, lse, dout, delta, dq, *ctx.sizes, **query_tile)
        queries, upstream = in_tiles(q, key_tile["QUERIES"]), in_tiles(dout, key_tile["QUERIES"])
        grid = (batch * k.shape[2], ceil_div(length, key_tile["KEYS"]))
        attention_key_value_gradients[grid](queries, k, v, ends, lse, upstream, delta, dk, dv, *ctx.sizes, **key_tile)
        dsinks = None
        if ctx.needs_input_grad[3]:
            share = torch.exp(sinks[:, None] - lse[..., :length] * math.log(2))
            dsinks = -(share * delta[..., :length]).sum((0, 2)).to(sinks.dtype)
        return dq, dk, dv, dsinks, None, None, None, None, None
