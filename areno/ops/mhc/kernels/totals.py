"""The parameters' gradients: the shares that programs left of them, added up in a fixed order and in one launch.

dfn has a few shares of many entries, and a program adds a block of those. dbase and dscale have many shares of a few
entries, and the first programs take one entry each.
"""

import triton
import triton.language as tl
from torch import Tensor

from areno.ops.backend import ceil_div
from areno.ops.launch import Relaunched

BLOCK = 1024


@Relaunched
@triton.jit(do_not_specialize=["fn_count", "mix_count"])
def totals_kernel(
    fn_shares: tl.tensor,
    mix_shares: tl.tensor,
    dfn: tl.tensor,
    dmix: tl.tensor,
    fn_count: int,
    mix_count: int,
    FN_SIZE: tl.constexpr,
    MIX_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    program, lanes, total = tl.program_id(0), tl.arange(0, BLOCK), tl.zeros((BLOCK,), tl.float32)
    if program < MIX_SIZE:
        for start in range(0, mix_count, BLOCK):
            total += tl.load(mix_shares + program * mix_count + start + lanes, start + lanes < mix_count, 0.0)
        tl.store(dmix + program, tl.sum(total))
    else:
        at = (program - MIX_SIZE) * BLOCK + lanes
        for share in tl.range(fn_count, loop_unroll_factor=4):
            total += tl.load(fn_shares + share * FN_SIZE + at, at < FN_SIZE, 0.0)
        tl.store(dfn + at, total, at < FN_SIZE)


def totals(fn_shares: Tensor, mix_shares: Tensor) -> tuple[Tensor, Tensor]:
    """`fn_shares` [shares, rows, nC] summed over its first dimension, and `mix_shares` [size, shares] over its last."""
    (fn_count, rows, width), (size, mix_count) = fn_shares.shape, mix_shares.shape
    dfn, dmix = fn_shares.new_empty((rows, width)), mix_shares.new_empty(size)
    totals_kernel[(size + ceil_div(rows * width, BLOCK),)](
        fn_shares, mix_shares, dfn, dmix, fn_count, mix_count, rows * width, size, BLOCK
    )
    return dfn, dmix
