"""The grouped product, out[row] = x[row] W[e]ᵀ + low[row] F[e]ᵀ + bias[e], where e is the row's expert.

`low` is the product of x with an adapter's first factor, and F is its second. A program takes a tile of one expert's
rows and a tile of columns. Neighbouring programs share the rows, and the next ones share the weights, so both come from
memory once. A program may read each row from its token, and it has one of three endings:

    store           out, at the row's sorted place or at that of its choice
    gate            z = out, and h = share · gate(z)
    gate backward   out is dh. From it and z come dz, and these columns' part of the share's gradient
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from areno.ops.activation import Gate
from areno.ops.activation.formulas import gated_and_slopes
from areno.ops.backend import ceil_div
from areno.ops.device import below, dot, store
from areno.ops.experts.four_bit import FourBit
from areno.ops.experts.kernels.rows import Rows
from areno.ops.experts.kernels.tiling import RANK_DEPTH, Tile, fitted
from areno.ops.experts.kernels.weights import Matrix, load_weights, stored, tile_outputs
from areno.ops.launch import Relaunched


@dataclass(frozen=True)
class Form:
    """What a product is compiled for, besides its matrices."""

    ending: str
    k: int
    from_tokens: bool
    to_choices: bool
    halves: bool
    activation: str | None = None
    limit: float | None = None
    shift: float = 0.0
    interleaved: bool = False


@Relaunched
@triton.jit
def _product(
    X: tl.tensor, W: tl.tensor, SCALES: tl.tensor, LOW: tl.tensor, F: tl.tensor, BIAS: tl.tensor,
    ORDER: tl.tensor, SLOTS: tl.tensor, ENDING: tl.tuple,
    M: tl.constexpr, FM: tl.constexpr, FORM: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """M and FM describe W and F. ENDING holds the tensors that the ending reads and writes."""
    slot = SLOTS + 3 * (tl.program_id(0) // M.across)
    expert, first, end = tl.load(slot), tl.load(slot + 1), tl.load(slot + 2)
    if end - first > (ROWS // 2 if FORM.halves else 0):
        _tile(X, W, SCALES, LOW, F, BIAS, ORDER, ENDING, expert, first, end, M, FM, FORM, ROWS)
    elif FORM.halves:  # noqa: SIM102 (the first test is the compiler's)
        if first < end:
            _tile(X, W, SCALES, LOW, F, BIAS, ORDER, ENDING, expert, first, end, M, FM, FORM, ROWS // 2)


@triton.jit
def _tile(
    X: tl.tensor, W: tl.tensor, SCALES: tl.tensor, LOW: tl.tensor, F: tl.tensor, BIAS: tl.tensor,
    ORDER: tl.tensor, ENDING: tl.tuple, expert: int, first: int, end: int,
    M: tl.constexpr, FM: tl.constexpr, FORM: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    # Rows past the expert's end repeat its last one, so that only the stores need a mask.
    across, live = tl.program_id(0) % M.across, (first + tl.arange(0, ROWS) < end)[:, None]
    row = tl.minimum(first + tl.arange(0, ROWS), end - 1)
    choice = tl.load(ORDER + row)
    source = (choice // FORM.k if FORM.from_tokens else row)[:, None].to(tl.int64)
    row, choice = row[:, None].to(tl.int64), choice[:, None].to(tl.int64)

    out = tl.full((ROWS, M.columns), 0, tl.float32)
    if LOW is not None:
        out = _multiply(out, LOW + row * FM.inputs, F, None, expert, across, FM)
    out = _multiply(out, X + source * M.inputs, W, SCALES, expert, across, M)
    output, inside = tile_outputs(across, M)
    if BIAS is not None:
        out += tl.load(BIAS + expert * M.outputs + output, inside, 0.0).to(tl.float32)

    if FORM.ending == "store":
        store(ENDING[0] + (choice if FORM.to_choices else row) * M.outputs + output, out, live & inside)
    elif FORM.ending == "gate":
        SHARES, H = ENDING[0], ENDING[1]
        if len(ENDING) > 2:
            store(ENDING[2] + row * M.outputs + output, out, live & inside)
        gate, up = out.reshape(ROWS, M.columns // 2, 2).split() if FORM.interleaved else _left_and_right(out)
        h = _gated(gate, up, FORM)[0] * tl.load(SHARES + choice).to(tl.float32)
        column = across * (M.columns // 2) + tl.arange(0, M.columns // 2)
        store(H + row * (M.outputs // 2) + column, h, live & below(column, M.outputs // 2, M.columns // 2))
    else:
        SHARES, Z, DZ, DSHARES = ENDING
        share, at_row = tl.load(SHARES + choice).to(tl.float32), row * (2 * M.outputs)
        dshare = _gate_backward(out, share, Z + at_row, DZ + at_row, live, across * M.columns, M, FORM)
        tl.store(DSHARES + choice * M.across + across, dshare[:, None], live)


@triton.jit
def _multiply(
    out: tl.tensor, X: tl.tensor, W: tl.tensor, SCALES: tl.tensor, expert: int, across: int, M: tl.constexpr
) -> tl.tensor:
    """Adds to `out` the product of the rows that start at X."""
    for at in range(0, M.inputs, M.depth):
        input = at + tl.arange(0, M.depth)[None, :]
        x = tl.load(X + input, below(input, M.inputs, M.depth), 0.0)
        out = dot(x, load_weights(W, SCALES, expert, at, across, M, x.dtype), out)
    return out


@triton.jit
def _left_and_right(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return x.reshape(x.shape[0], 2, x.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit
def _gated(gate: tl.tensor, up: tl.tensor, FORM: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    NAME: tl.constexpr = FORM.activation
    return gated_and_slopes(gate.to(tl.float32), up.to(tl.float32), NAME, FORM.limit, FORM.shift)


@triton.jit
def _gate_backward(
    dh: tl.tensor, share: tl.tensor, Z: tl.tensor, DZ: tl.tensor, live: tl.tensor, left: int,
    M: tl.constexpr, FORM: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Stores dz and returns Σ dh · gate(z). It works on a few columns at a time, or the registers would not do."""
    COLUMNS: tl.constexpr = dh.shape[1]
    if dh.numel > (8192 if M.columns > 128 else 4096):
        first, second = _left_and_right(dh)
        dshare = _gate_backward(first, share, Z, DZ, live, left, M, FORM)
        dshare += _gate_backward(second, share, Z, DZ, live, left + COLUMNS // 2, M, FORM)
    else:
        if FORM.interleaved:
            column = 2 * left + tl.arange(0, 2 * COLUMNS)[None, :]
            inside = below(column, 2 * M.outputs, 2 * M.columns)
            gate, up = tl.load(Z + column, inside, 0.0).reshape(dh.shape[0], COLUMNS, 2).split()
        else:
            column = left + tl.arange(0, COLUMNS)[None, :]
            inside = below(column, M.outputs, M.columns)
            gate, up = tl.load(Z + column, inside, 0.0), tl.load(Z + M.outputs + column, inside, 0.0)
        h, by_gate, by_up = _gated(gate, up, FORM)
        dshare = tl.sum(dh * h, 1)
        dh *= share
        if FORM.interleaved:
            store(DZ + column, tl.interleave(dh * by_gate, dh * by_up), live & inside)
        else:
            store(DZ + column, dh * by_gate, live & inside)
            store(DZ + M.outputs + column, dh * by_up, live & inside)
    return dshare


class Product(NamedTuple):
    """x Wᵀ + low factorᵀ + bias, or x W + low factor if `backward`. Each method launches it with one ending."""

    rows: Rows
    tile: Tile
    x: Tensor
    weight: Tensor | FourBit
    backward: bool
    from_tokens: bool
    """Whether x has a line for each token, and not for each row."""
    low: Tensor | None = None
    factor: Tensor | None = None
    bias: Tensor | None = None

    def result(self, to_choices: bool = False) -> Tensor:
        matrix = self._matrix()
        out = self.x.new_empty(len(self.rows.order), matrix.outputs)
        self._launch("store", (out,), matrix, to_choices=to_choices)
        return out

    def gated(self, shares: Tensor, gate: Gate, keep: bool) -> tuple[Tensor, Tensor | None]:
        """h, and z if it is to be kept."""
        matrix = self._matrix(parts=1 if gate.interleaved else 2, least_columns=32)
        h = self.x.new_empty(len(self.rows.order), matrix.outputs // 2)
        z = h.new_empty(len(h), matrix.outputs) if keep else None
        self._launch("gate", (shares, h) if z is None else (shares, h, z), matrix, gate)
        return h, z

    def gate_gradients(self, shares: Tensor, gate: Gate, z: Tensor) -> tuple[Tensor, Tensor]:
        """dz and the shares' gradient, where the product is dh."""
        matrix = self._matrix()
        dz, parts = torch.empty_like(z), z.new_empty(*shares.shape, matrix.across, dtype=torch.float32)
        self._launch("gate backward", (shares, z, dz, parts), matrix, gate)
        return dz, parts.sum(-1).to(shares.dtype)

    def _matrix(self, parts: int = 1, least_columns: int = 16) -> Matrix:
        inputs, outputs = self.x.shape[1], self.weight.shape[2 if self.backward else 1]
        least = 64 if isinstance(self.weight, FourBit) else 16  # Triton 3.6 fails on narrower tiles of unpacked weights
        depth = fitted(self.tile.depth, inputs, least)
        columns = fitted(self.tile.columns, outputs, max(least, least_columns))
        return Matrix(inputs, outputs, depth, columns, ceil_div(outputs, columns), parts)

    def _launch(
        self,
        ending: str,
        tensors: tuple[Tensor, ...],
        matrix: Matrix,
        gate: Gate | None = None,
        to_choices: bool = False,
    ) -> None:
        rows, tile, factor, factor_matrix = self.rows, self.tile, None, None
        if self.low is not None and self.factor is not None:
            rank = self.low.shape[1]
            thin = replace(matrix, inputs=rank, depth=fitted(RANK_DEPTH, rank))
            factor, _, factor_matrix = stored(self.factor, self.backward, thin, tma=False)
        is_whole = (matrix.columns, matrix.depth) == (tile.columns, tile.depth)
        weight, scales, matrix = stored(self.weight, self.backward, matrix, tma=tile.tma and is_whole)
        form = Form(ending, rows.k, self.from_tokens, to_choices, tile.halves, *gate or ())
        _product[(len(rows.slots) * matrix.across,)](
            self.x, weight, scales, self.low, factor, self.bias, rows.order, rows.slots, tensors,
            matrix, factor_matrix, form, rows.tile, num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip
