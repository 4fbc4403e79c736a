"""The tiles of each kernel, by the card and by how the weights are stored."""

from typing import NamedTuple

from torch import Tensor

from areno.ops.backend import has_large_shared_memory, power_of_two

RANK_DEPTH = 32
"""Of the step with an adapter's second factor. A single step has its own shared memory, beside the main loop's."""


class Tile(NamedTuple):
    columns: int
    depth: int
    """How much of the sum one step of the loop takes."""
    warps: int
    stages: int
    halves: bool = False
    """Whether an expert's last rows take a tile of half the height, if they fit one. That halves the rows wasted."""
    tma: bool = False


class Tiling(NamedTuple):
    rows: int
    product: Tile
    thin: Tile = Tile(64, 64, 4, 3)
    """For a product with an adapter's first factor."""
    thin_gradient: Tile = Tile(64, 64, 4, 3)
    gradient: Tile = Tile(128, 32, 4, 3)


LARGE = Tiling(128, Tile(256, 64, 8, 4, halves=True, tma=True), Tile(64, 64, 4, 4), gradient=Tile(128, 64, 4, 3))
LARGE_FOUR_BIT = LARGE._replace(product=Tile(128, 64, 4, 3, halves=True))
"""Two such programs fit a multiprocessor, so one unpacks its weights while the other multiplies."""
SMALL = Tiling(128, Tile(128, 64, 8, 3, halves=True))
FLOAT32 = Tiling(32, *[Tile(64, 32, 4, 2)] * 4)


def tiling_for(x: Tensor, four_bit: bool) -> Tiling:
    if x.element_size() > 2:
        return FLOAT32
    if not has_large_shared_memory(x):
        return SMALL
    return LARGE_FOUR_BIT if four_bit else LARGE


def fitted(tile: int, size: int, least: int = 16) -> int:
    """A tile's side, no longer than the matrix needs."""
    return max(min(tile, power_of_two(size)), least)
