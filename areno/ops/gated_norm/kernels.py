"""y = norm(x · f(gate)) · weight, or norm(x) · weight · f(gate), where the norm acts on groups of columns.

x and gate are [rows, width], and a program holds one group of a few rows. The backward finds the RMS again. For the
weight's gradient a fixed number of programs share the rows, and their sums are added in a fixed order.
"""

from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from areno.ops.activation.formulas import value_and_slope
from areno.ops.backend import ceil_div, dense, power_of_two, rows_of
from areno.ops.device import store
from areno.ops.gated_norm.reference import Norm
from areno.ops.launch import Relaunched
from areno.ops.rebuild import rebuildable

TILE, PER_WARP, PARTIAL_SUMS = 2048, 512, 528


@triton.jit
def _weights(weight: tl.tensor, inside: tl.tensor, WEIGHTS: tl.constexpr, GROUP: tl.constexpr) -> tl.tensor:
    """Loaded for every row, they have the tile's layout. As one row they would pull the tile through shared memory."""
    column = tl.program_id(1) % (WEIGHTS // GROUP) * GROUP + tl.arange(0, inside.shape[1])[None, :]
    return tl.load(weight + column.broadcast_to(inside.shape), inside, 0.0).to(tl.float32)


@Relaunched
@triton.jit(do_not_specialize=["rows"])
def _gated_norm_kernel(
    x: tl.tensor, gate: tl.tensor, weight: tl.tensor, y: tl.tensor, rows: int, EPS: tl.constexpr,
    WIDTH: tl.constexpr, X_STRIDE: tl.constexpr, GATE_STRIDE: tl.constexpr, BEFORE_GATE: tl.constexpr,
    GATE: tl.constexpr, WEIGHTS: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * GROUP + tl.arange(0, COLUMNS)[None, :]
    in_group = (tl.arange(0, COLUMNS)[None, :] < GROUP) & (column < WIDTH)
    inside = (row < rows) & in_group
    value = tl.load(x + row * X_STRIDE + column, inside, 0.0).to(tl.float32)
    z = tl.load(gate + row * GATE_STRIDE + column, inside, 0.0).to(tl.float32)
    out = value * value_and_slope(z, GATE)[0]
    if weight is not None:
        normed = value if BEFORE_GATE else out
        out *= tl.rsqrt(tl.sum(normed * normed, 1, keep_dims=True) / GROUP + EPS)
        out *= _weights(weight, inside, WEIGHTS, GROUP)
    store(y + row * WIDTH + column, out, inside)


@Relaunched
@triton.jit(do_not_specialize=["rows"])
def _gated_norm_backward_kernel(
    x: tl.tensor, gate: tl.tensor, weight: tl.tensor, dy: tl.tensor,
    dx: tl.tensor, d_gate: tl.tensor, sums: tl.tensor, rows: int, EPS: tl.constexpr,
    WIDTH: tl.constexpr, X_STRIDE: tl.constexpr, GATE_STRIDE: tl.constexpr,
    DY_STRIDE: tl.constexpr, D_GATE_STRIDE: tl.constexpr, BEFORE_GATE: tl.constexpr,
    GATE: tl.constexpr, WEIGHTS: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    column = tl.program_id(1) * GROUP + tl.arange(0, COLUMNS)[None, :]
    in_group = (tl.arange(0, COLUMNS)[None, :] < GROUP) & (column < WIDTH)
    d_weight = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        row = (first + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        inside = (row < rows) & in_group
        value = tl.load(x + row * X_STRIDE + column, inside, 0.0).to(tl.float32)
        z = tl.load(gate + row * GATE_STRIDE + column, inside, 0.0).to(tl.float32)
        d_product = tl.load(dy + row * DY_STRIDE + column, inside, 0.0).to(tl.float32)
        opening, slope = value_and_slope(z, GATE)

        # In either order y = product · scale · weight. The orders differ only in whose RMS gives the scale.
        d_value = 0.0
        if weight is not None:
            product = value * opening
            normed = value if BEFORE_GATE else product
            scale = tl.where(row < rows, tl.rsqrt(tl.sum(normed * normed, 1, keep_dims=True) / GROUP + EPS), 0.0)
            if sums is not None:
                d_weight += d_product * product * scale
            d_product *= scale * _weights(weight, inside, WEIGHTS, GROUP)
            d_normed = -normed * (scale * scale * tl.sum(d_product * product, 1, keep_dims=True) / GROUP)
            if BEFORE_GATE:
                d_value = d_normed
            else:
                d_product += d_normed
        store(dx + row * WIDTH + column, d_product * opening + d_value, inside)
        store(d_gate + row * D_GATE_STRIDE + column, d_product * value * slope, inside)
    if sums is not None:
        tl.store(sums + tl.program_id(0) * WIDTH + column, tl.sum(d_weight, 0, keep_dims=True), in_group)


def _tile(weight: Tensor | None, norm: Norm) -> dict[str, Any]:
    group = min(norm.group_size, 512) if weight is None else norm.group_size
    columns = power_of_two(group)
    rows = max(TILE // columns, 1)
    form = {"GATE": norm.gate, "WEIGHTS": 0 if weight is None else len(weight)}
    return form | {"GROUP": group, "ROWS": rows, "COLUMNS": columns, "num_warps": min(rows * columns // PER_WARP, 16)}


def forward(x: Tensor, gate: Tensor, weight: Tensor | None, norm: Norm) -> Tensor:
    """The caller saves the three tensors, so the next projection need not save the result."""
    return rebuildable(_forward(x, gate, weight, norm), partial(_forward, norm=norm), x, gate, weight)


def _forward(x: Tensor, gate: Tensor, weight: Tensor | None, norm: Norm) -> Tensor:
    y, x, gate, tile = x.new_empty(x.shape), rows_of(x), rows_of(gate), _tile(weight, norm)
    rows, width = x.shape
    _gated_norm_kernel[ceil_div(rows, tile["ROWS"]), ceil_div(width, tile["GROUP"])](
        x, gate, weight, y, rows, norm.eps, width, x.stride(0), gate.stride(0), norm.before_gate, **tile
    )
    return y


def backward(
    x: Tensor, gate: Tensor, weight: Tensor | None, norm: Norm, dy: Tensor, d_gate: Tensor, trained: bool
) -> tuple[Tensor, Tensor | None]:
    """Fills d_gate, which may be a slice. Returns dx, and the gradient of the weight if it is `trained`."""
    dx, x, gate, dy, tile = x.new_empty(x.shape), rows_of(x), rows_of(gate), rows_of(dy), _tile(weight, norm)
    rows, width = x.shape
    programs, groups, sums = ceil_div(rows, tile["ROWS"]), ceil_div(width, tile["GROUP"]), None
    if trained:
        programs = min(programs, ceil_div(PARTIAL_SUMS, groups))
        sums = x.new_empty(programs, width, dtype=torch.float32)
    _gated_norm_backward_kernel[programs, groups](
        x, gate, weight, dy, dx, d_gate, sums, rows, norm.eps,
        width, x.stride(0), gate.stride(0), dy.stride(0), rows_of(d_gate).stride(0), norm.before_gate, **tile,
    )  # fmt: skip
    return dx, None if sums is None else sums.view(-1, tile["WEIGHTS"]).sum(0)


class GatedNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gate: Tensor, weight: Tensor | None, norm: Norm) -> Tensor:
        weight = dense(weight)
        ctx.save_for_backward(x, gate, weight)
        ctx.norm = norm
        return forward(x, gate, weight, norm)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, gate, weight = ctx.saved_tensors
        d_gate = gate.new_empty(gate.shape)
        dx, d_weight = backward(x, gate, weight, ctx.norm, dy, d_gate, ctx.needs_input_grad[2])
        return dx, d_gate, d_weight, None
