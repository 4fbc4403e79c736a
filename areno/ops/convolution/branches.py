"""`causal_conv1d` in a row of trees: from its tokens to the slots of its tiles (`areno.ops.branches`)."""

from collections.abc import Callable

import torch
from torch import Tensor

from areno.ops.backend import use_triton
from areno.ops.branches import Tiles
from areno.ops.convolution import reference
from areno.ops.picks import pick


@torch.compiler.disable
def convolution_along_branches(
    x: Tensor, weight: Tensor, bias: Tensor | None, tiles: Tiles, *, silu: bool = True
) -> Tensor:
    """[1, T, channels] to [1, S, channels]."""
    if use_triton(x):
        from areno.ops.convolution.tile_kernels import TileConvolution

        return TileConvolution.apply(x, weight, bias, tiles, silu)
    return tile_by_tile(lambda rows: reference.causal_conv1d(rows, weight, bias, None, silu), x, tiles)


def tile_by_tile(convolve: Callable[[Tensor], Tensor], x: Tensor, tiles: Tiles) -> Tensor:
    """The same for any causal `convolve`. It gets a row for each tile: the leads, and then the slots."""
    parts = [pick(x, picks)[0].unflatten(0, (len(tiles.parents), -1)) for picks in (tiles.leads, tiles.spread)]
    return convolve(torch.cat(parts, 1))[:, tiles.reach :].flatten(0, 1)[None]
