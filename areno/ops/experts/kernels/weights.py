"""Loads a tile of one expert's matrix, in whichever form it is stored."""

import struct
from dataclasses import dataclass, replace
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from areno.ops.device import below, narrow
from areno.ops.experts.four_bit import LEVELS, SMALLEST_BLOCK, FourBit

_HAS_PTX = tl.constexpr(not triton.knobs.runtime.interpret and not torch.version.hip)
_RUN = tl.constexpr(SMALLEST_BLOCK)
"""So many neighbouring weights share a scale in every format, and are one 16-byte load."""

_TABLES = {
    name: struct.unpack("<8i", b"".join(struct.pack("<16f", *levels)[byte::4] for byte in (2, 3)))
    for name, levels in LEVELS.items()
}
"""For each format, the low bytes of its bfloat16 levels and then the high ones, as eight words."""


@dataclass(frozen=True)
class Matrix:
    """How each expert's matrix lies in memory, and how it is cut into tiles of `depth` inputs and `columns` outputs."""

    inputs: int
    outputs: int
    depth: int
    columns: int
    across: int
    """The tiles that cover the outputs."""
    parts: int
    """A tile takes as many columns from each of so many equal parts of the outputs: two for gate and up."""
    by_output: bool = True
    """Whether one output's weights lie together, and not one input's."""
    format: str = "dense"
    block: int = 0
    table: tuple[int, ...] = ()


def stored(weight: Tensor | FourBit, backward: bool, matrix: Matrix, tma: bool) -> tuple[Any, Tensor | None, Matrix]:
    """The values, the scales and the description that a kernel needs for x Wᵀ, or for dy W if `backward`."""
    if isinstance(weight, FourBit):
        codes, scales = (x.flatten().view(torch.int32) for x in weight)  # Triton prefetches nothing narrower
        name, by_output = weight.format, not backward
        return codes, scales, replace(matrix, by_output=by_output, format=name, block=weight.block, table=_TABLES[name])
    is_view = weight.mT.is_contiguous()
    weight, matrix = weight.mT if is_view else weight.contiguous(), replace(matrix, by_output=backward == is_view)
    is_aligned = weight.shape[2] % 8 == 0 and weight.data_ptr() % 16 == 0
    if not (tma and is_aligned and (matrix.by_output or matrix.parts == 1)):
        return weight, None, matrix
    # Hopper's copy engine (TMA) needs no address or mask for each value, which leaves the registers to the sums.
    lines = [matrix.columns // matrix.parts, matrix.depth] if matrix.by_output else [matrix.depth, matrix.columns]
    in_parts = weight.view(len(weight) * matrix.parts, -1, weight.shape[2])
    return TensorDescriptor.from_tensor(in_parts, [matrix.parts, *lines]), None, matrix


@triton.jit
def tile_outputs(across: int, M: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The outputs in tile number `across`, and which of them exist."""
    SPAN: tl.constexpr = M.columns // M.parts
    column = tl.arange(0, M.columns)
    if M.parts == 1:
        in_part = across * SPAN + column
        output = in_part
    else:
        in_part = across * SPAN + column % SPAN
        output = in_part + column // SPAN * (M.outputs // M.parts)
    return output, below(in_part, M.outputs // M.parts, SPAN)


@triton.jit
def load_weights(
    W: tl.tensor, SCALES: tl.tensor, expert: int, at: int, across: int, M: tl.constexpr, dtype: tl.constexpr
) -> tl.tensor:
    """[depth, columns], from input `at` on, with zeros beyond the matrix."""
    output, has_output = tile_outputs(across, M)
    input = at + tl.arange(0, M.depth)
    has_input = below(input, M.inputs, M.depth)
    if M.format != "dense":
        if M.by_output:
            tile = _unpack(W, SCALES, expert * M.outputs + output, has_output, at, M.inputs, M.depth, M)
        else:
            tile = _unpack(W, SCALES, expert * M.inputs + input, has_input, across * M.columns, M.outputs, M.columns, M)
    elif isinstance(W, tl.tensor):
        matrix = W + tl.cast(expert, tl.int64) * (M.inputs * M.outputs)
        if M.by_output:
            tile = tl.load(matrix + (output[:, None] * M.inputs + input), has_output[:, None] & has_input, 0.0)
        else:
            tile = tl.load(matrix + (input[:, None] * M.outputs + output), has_input[:, None] & has_output, 0.0)
    elif M.by_output:
        tile = W.load([expert * M.parts, across * (M.columns // M.parts), at]).reshape(M.columns, M.depth)
    else:
        tile = W.load([expert, at, across * M.columns]).reshape(M.depth, M.columns)
    return tl.trans(tile.to(dtype)) if M.by_output else tile.to(dtype)


@triton.jit
def _unpack(
    CODES: tl.tensor, SCALES: tl.tensor, line: tl.tensor, has_line: tl.tensor, left: int,
    LENGTH: tl.constexpr, SPAN: tl.constexpr, M: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[lines, SPAN] in bfloat16, from place `left` on. All the experts' lines of LENGTH weights are counted through."""
    LINES: tl.constexpr = line.shape[0]
    word, run = tl.arange(0, SPAN // 8) + left // 8, tl.arange(0, SPAN // _RUN) + left // _RUN
    word = tl.max_contiguous(tl.multiple_of(word, SPAN // 8), SPAN // 8)
    inside = has_line[:, None] & below(word, LENGTH // 8, SPAN // 8)
    words = tl.load(CODES + line[:, None].to(tl.int64) * (LENGTH // 8) + word, inside, 0)

    block = line[:, None] * (LENGTH // M.block) + run * _RUN // M.block
    inside = has_line[:, None] & below(run, LENGTH // _RUN, SPAN // _RUN)
    if M.format == "nf4":
        scale = tl.load(SCALES + (block >> 1), inside, 0) >> (block & 1) * 16 & 0xFFFF
    else:  # an exponent alone
        scale = (tl.load(SCALES + (block >> 2), inside, 0) >> (block & 3) * 8 & 0xFF) << 7
    scale = (scale * 0x10001)[:, :, None].broadcast_to(LINES, SPAN // _RUN, _RUN // 8).reshape(words.shape)

    # The table of levels stays in registers, its low bytes apart from its high ones. A byte permutation looks up four
    # codes among eight bytes, so two of them cover the table, and a third picks between them by each code's top bit.
    place, half = words & 0x77777777, (words >> 1) & 0x44444444 | 0x32103210
    w01, w23 = _four_weights(place, half, scale, M)
    w45, w67 = _four_weights(place >> 16, half >> 16, scale, M)
    return _halves(tl.interleave(tl.interleave(w01, w45), tl.interleave(w23, w67))).reshape(LINES, SPAN)


@triton.jit
def _four_weights(place: tl.tensor, half: tl.tensor, scale: tl.tensor, M: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    low, high = _look_up(place, half, M, 0), _look_up(place, half, M, 4)
    first, second = _permute(low, high, _like(low, 0x5140)), _permute(low, high, _like(low, 0x7362))
    return _multiply_pairs(first, scale), _multiply_pairs(second, scale)


@triton.jit
def _look_up(place: tl.tensor, half: tl.tensor, M: tl.constexpr, WORD: tl.constexpr) -> tl.tensor:
    first = _permute(_like(place, M.table[WORD]), _like(place, M.table[WORD + 1]), place)
    second = _permute(_like(place, M.table[WORD + 2]), _like(place, M.table[WORD + 3]), place)
    return _permute(first, second, half)


@triton.jit
def _permute(a: tl.tensor, b: tl.tensor, selector: tl.tensor) -> tl.tensor:
    """Byte i of the result is that one of the eight bytes of (a, b) which nibble i of the selector names."""
    if _HAS_PTX:
        out = tl.inline_asm_elementwise("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [a, b, selector], tl.int32, True, 1)
    else:
        i = tl.arange(0, 4)
        index = selector[:, :, None] >> 4 * i
        word = tl.where((index & 4) == 0, a[:, :, None], b[:, :, None])
        out = tl.sum((word >> (index & 3) * 8 & 0xFF) << 8 * i, 2)
    return out


@triton.jit
def _multiply_pairs(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """The products of the two bfloat16 values in each word. Before Hopper there is only a multiply-add for that."""
    if _HAS_PTX:
        zero = _like(a, 0)
        out = tl.inline_asm_elementwise("fma.rn.bf16x2 $0, $1, $2, $3;", "=r,r,r,r", [a, b, zero], tl.int32, True, 1)
    else:
        products = narrow(_halves(a).to(tl.float32) * _halves(b).to(tl.float32), tl.bfloat16)
        low, high = products.to(tl.uint16, bitcast=True).to(tl.int32).split()
        out = low | high << 16
    return out


@triton.jit
def _halves(words: tl.tensor) -> tl.tensor:
    """[..., 2]: the bfloat16 values in each word."""
    return tl.join(words.to(tl.int16), (words >> 16).to(tl.int16)).to(tl.bfloat16, bitcast=True)


@triton.jit
def _like(x: tl.tensor, VALUE: tl.constexpr) -> tl.tensor:
    return tl.full(x.shape, VALUE, tl.int32)
