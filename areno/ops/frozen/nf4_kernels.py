"""w[i] = code[nibble i] · scale[i // BLOCK], where a nested scale is code2[byte] · scale2[block // BLOCK2] + offset.

That is bitsandbytes' format, with the first weight of a byte in its high half. Its own function takes three launches
and several times as long on the host, which bounds a step. A program here takes a few blocks.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from areno.ops.backend import ceil_div
from areno.ops.device import store
from areno.ops.launch import Relaunched

TILE = 2048


@Relaunched
@triton.jit
def _unpack(
    PACKED: tl.tensor, CODE: tl.tensor, SCALES: tl.tensor, CODE2: tl.tensor, SCALES2: tl.tensor, OFFSET: tl.tensor,
    W: tl.tensor, start: tl.tensor, size: tl.tensor, BLOCK2: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    block = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
    live = block * BLOCK < size
    scale = tl.load(SCALES + block, live, 0)
    if CODE2 is not None:
        scale = tl.load(CODE2 + scale.to(tl.int32)) * tl.load(SCALES2 + block // BLOCK2, live, 0.0) + tl.load(OFFSET)
    byte = block * (BLOCK // 2) + tl.arange(0, BLOCK // 2)[None, :]
    packed = tl.load(PACKED + byte, byte < (size + 1) // 2, 0).to(tl.int32)
    values = tl.interleave(tl.load(CODE + (packed >> 4)), tl.load(CODE + (packed & 15)))
    index = block * BLOCK + tl.arange(0, BLOCK)[None, :]
    store(W + start + index, values * scale, index < size)


def unpack(parts: Sequence[Tensor], states: Sequence[Any]) -> Tensor:
    """The parts one below the other."""
    shape = (sum(state.shape[0] for state in states), states[0].shape[1])
    matrix, start = torch.empty(shape, dtype=states[0].dtype, device=parts[0].device), 0
    for part, state in zip(parts, states, strict=True):
        size, blocks, outer = state.shape[0] * shape[1], max(TILE // state.blocksize, 1), state.state2
        nested = (outer.code, outer.absmax, state.offset) if state.nested else (None, None, None)
        _unpack[(ceil_div(size, blocks * state.blocksize),)](
            part.data.view(torch.uint8), state.code, state.absmax, *nested, matrix, start, size,
            outer.blocksize if state.nested else 0, state.blocksize, blocks,
        )  # fmt: skip
        start += size
    return matrix
