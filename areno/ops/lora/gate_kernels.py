"""The gate of an MLP together with the adapter products on either side of it. The formulas are in mlp.py.

The frozen part of [gate, up] is [rows, 2 width], t1 [rows, R1], b1 [2 width, R1] and a2 [R2, width]. A forward program
walks along a tile of rows, and a backward program down a tile of columns. Whatever is summed across programs is
written as partial sums and added afterwards, in a fixed order.
"""

import triton
import triton.language as tl
from torch import Tensor

from areno.ops.activation.formulas import value_and_slope
from areno.ops.backend import ceil_div, has_large_shared_memory
from areno.ops.device import dot, narrow, store
from areno.ops.launch import Relaunched

# (rows, columns, warps, stages, programs in a wave)
LARGE_TILES = {"forward": (64, 64, 4, 4, 528), "backward": (64, 64, 4, 3, 264)}
SMALL_TILES = {"forward": (32, 64, 4, 2, 1056), "backward": (32, 64, 4, 2, 528)}
SMALLEST_TILES = {"forward": (16, 32, 4, 2, 1056), "backward": (16, 32, 4, 2, 528)}


@triton.jit
def _thin(line: tl.tensor, lines: int, RANK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Offsets and mask of some lines of a [lines, RANK] matrix, padded to what a product takes."""
    r = tl.arange(0, max(triton.next_power_of_2(RANK), 16))[None, :]
    return line[:, None] * RANK + r, (line[:, None] < lines) & (r < RANK)


@triton.jit
def _flat(column: tl.tensor, width: int, RANK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The same for some columns of a [RANK, width] matrix."""
    r = tl.arange(0, max(triton.next_power_of_2(RANK), 16))[:, None]
    return r * width + column[None, :], (column[None, :] < width) & (r < RANK)


@triton.jit
def _walk(part: int, span: int, tiles: int) -> tuple[tl.tensor, tl.tensor]:
    """The tiles of one part. It has some: with a path around the loop, ptxas would run its products one at a time."""
    begin, end = part * span, tl.minimum((part + 1) * span, tiles)
    tl.assume(begin < end)
    return begin, end


@Relaunched
@triton.jit(do_not_specialize=["rows", "span"])
def _gate_forward(
    GATE_UP: tl.tensor, T1: tl.tensor, B1: tl.tensor, A2: tl.tensor, H: tl.tensor, T2: tl.tensor,
    rows: int, width: int, span: int, R1: tl.constexpr, R2: tl.constexpr, NAME: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    row, part = tl.program_id(1) * ROWS + tl.arange(0, ROWS), tl.program_id(0)
    GATE_UP += row[:, None].to(tl.int64) * (2 * width)
    H += row[:, None].to(tl.int64) * width
    at_t1, in_t1 = _thin(row, rows, R1)
    at_t2, in_t2 = _thin(row, rows, R2)
    t1, t2 = tl.load(T1 + at_t1, in_t1, 0.0), tl.zeros(at_t2.shape, tl.float32)
    begin, end = _walk(part, span, tl.cdiv(width, COLUMNS))
    for tile in tl.range(begin, end, num_stages=STAGES):
        column = tile * COLUMNS + tl.arange(0, COLUMNS)
        inside = (row[:, None] < rows) & (column[None, :] < width)
        at_b, in_b = _thin(column, width, R1)
        at_a, in_a = _flat(column, width, R2)
        gate = tl.load(GATE_UP + column[None, :], inside, 0.0).to(tl.float32)
        up = tl.load(GATE_UP + width + column[None, :], inside, 0.0).to(tl.float32)
        gate = dot(t1, tl.trans(tl.load(B1 + at_b, in_b, 0.0)), gate)
        up = dot(t1, tl.trans(tl.load(B1 + width * R1 + at_b, in_b, 0.0)), up)
        value, _ = value_and_slope(gate, NAME)
        h = narrow(value * up, t1.dtype)
        tl.store(H + column[None, :], h, inside)
        t2 = dot(h, tl.trans(tl.load(A2 + at_a, in_a, 0.0)), t2)
    store(T2 + part.to(tl.int64) * rows * R2 + at_t2, t2, in_t2)


@Relaunched
@triton.jit(do_not_specialize=["rows", "span"])
def _gate_backward(
    GATE_UP: tl.tensor, SCALES: tl.tensor, T1: tl.tensor, B1: tl.tensor, A2: tl.tensor, DH: tl.tensor, DT2: tl.tensor,
    DGATE_UP: tl.tensor, DT1: tl.tensor, DB1_DA2: tl.tensor,
    rows: int, width: int, span: int, R1: tl.constexpr, R2: tl.constexpr, NAME: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    column, part = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), tl.program_id(1)
    DT1 += tl.program_id(0).to(tl.int64) * rows * R1
    at_b, in_b = _thin(column, width, R1)
    at_a, in_a = _flat(column, width, R2)
    b_gate, b_up = tl.load(B1 + at_b, in_b, 0.0), tl.load(B1 + width * R1 + at_b, in_b, 0.0)
    a = tl.load(A2 + at_a, in_a, 0.0)
    db_gate, db_up = tl.zeros(b_gate.shape, tl.float32), tl.zeros(b_gate.shape, tl.float32)
    da = tl.zeros((COLUMNS, a.shape[0]), tl.float32)
    begin, end = _walk(part, span, tl.cdiv(rows, ROWS))
    for tile in tl.range(begin, end, num_stages=STAGES):
        row = tile * ROWS + tl.arange(0, ROWS)
        inside = (row[:, None] < rows) & (column[None, :] < width)
        at = row[:, None].to(tl.int64) * (2 * width) + column[None, :]
        at_t1, in_t1 = _thin(row, rows, R1)
        at_t2, in_t2 = _thin(row, rows, R2)
        t1, dt2 = tl.load(T1 + at_t1, in_t1, 0.0), tl.load(DT2 + at_t2, in_t2, 0.0)
        scale = 1.0 if SCALES is None else tl.load(SCALES + row[:, None], row[:, None] < rows, 0.0)
        gate = dot(t1, tl.trans(b_gate), scale * tl.load(GATE_UP + at, inside, 0.0).to(tl.float32))
        up = dot(t1, tl.trans(b_up), scale * tl.load(GATE_UP + width + at, inside, 0.0).to(tl.float32))
        dh = dot(dt2, a, tl.load(DH + row[:, None].to(tl.int64) * width + column[None, :], inside, 0.0).to(tl.float32))
        value, slope = value_and_slope(gate, NAME)
        h, dgate, dup = narrow(value * up, a.dtype), narrow(dh * up * slope, a.dtype), narrow(dh * value, a.dtype)
        tl.store(DGATE_UP + at, dgate, inside)
        tl.store(DGATE_UP + width + at, dup, inside)
        store(DT1 + at_t1, dot(dup, b_up, dot(dgate, b_gate)), in_t1)
        db_gate, db_up = dot(tl.trans(dgate), t1, db_gate), dot(tl.trans(dup), t1, db_up)
        da = dot(tl.trans(h), dt2, da)
    DB1_DA2 += part.to(tl.int64) * width * (2 * R1 + R2)
    store(DB1_DA2 + at_b, db_gate, in_b)
    store(DB1_DA2 + width * R1 + at_b, db_up, in_b)
    store(DB1_DA2 + 2 * width * R1 + at_a, tl.trans(da), in_a)


def _tiles(t1: Tensor, a2: Tensor, direction: str) -> tuple[int, int, int, int, int]:
    if t1.element_size() > 2:
        return SMALLEST_TILES[direction]
    roomy = has_large_shared_memory(t1) and max(t1.shape[1], len(a2)) <= 32
    return (LARGE_TILES if roomy else SMALL_TILES)[direction]


def _share(tiles: int, across: int, programs: int) -> tuple[int, int]:
    """(parts, tiles in a part) of a walk, so that `across` walks side by side fill whole waves of `programs`.

    A program's start and end cost about as much as two tiles.
    """
    spans = [max(ceil_div(tiles, max(waves * programs // max(across, 1), 1)), 1) for waves in (1, 2, 3)]
    costs = [(ceil_div(across * ceil_div(tiles, span), programs) * (span + 2), -span) for span in spans]
    span = -min(costs)[1]
    return ceil_div(tiles, span), span


def gate_forward(gate_up: Tensor, t1: Tensor, b1: Tensor, a2: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    """(h, t2)"""
    (rows, r1), (r2, width) = t1.shape, a2.shape
    tile_rows, columns, warps, stages, programs = _tiles(t1, a2, "forward")
    across = ceil_div(rows, tile_rows)
    parts, span = _share(ceil_div(width, columns), across, programs)
    h, t2 = t1.new_empty(rows, width), t1.new_empty(parts, rows, r2)
    _gate_forward[parts, across](
        gate_up, t1, b1, a2, h, t2, rows, width, span, r1, r2, activation, tile_rows, columns, stages, num_warps=warps
    )
    return h, t2.sum(0, dtype=t2.dtype)


def gate_backward(
    gate_up: Tensor, scales: Tensor | None, t1: Tensor, b1: Tensor, a2: Tensor, dh: Tensor, dt2: Tensor, activation: str
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """(d[gate, up], dt1, db1, da2), from dt2 and the frozen part of dh. `scales` are the rows' where gate_up is FP8."""
    (rows, r1), (r2, width) = t1.shape, a2.shape
    tile_rows, columns, warps, stages, programs = _tiles(t1, a2, "backward")
    across = ceil_div(width, columns)
    parts, span = _share(ceil_div(rows, tile_rows), across, programs)
    dgate_up, dt1 = t1.new_empty(gate_up.shape), t1.new_empty(across, rows, r1)
    db1_da2 = t1.new_empty(parts, b1.numel() + a2.numel())
    _gate_backward[across, parts](
        gate_up, scales, t1, b1, a2, dh, dt2, dgate_up, dt1, db1_da2,
        rows, width, span, r1, r2, activation, tile_rows, columns, stages, num_warps=warps,
    )  # fmt: skip
    db1, da2 = db1_da2.sum(0, dtype=t1.dtype).split([b1.numel(), a2.numel()])
    return dgate_up, dt1.sum(0, dtype=t1.dtype), db1.view(b1.shape), da2.view(a2.shape)
