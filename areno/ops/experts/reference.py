"""The routed experts in plain PyTorch: a copy of each token for each of its experts, sorted by expert."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from areno.ops.activation import Gate, activate_and_mul
from areno.ops.experts.dispatch import Dispatch
from areno.ops.experts.four_bit import FourBit
from areno.ops.experts.projection import Projection


def routed_mlp(
    x: Tensor,
    chosen: Tensor,
    shares: Tensor,
    gate_up: Projection,
    down: Projection,
    gate: Gate | Callable[[Tensor], Tensor],
) -> Tensor:
    dispatch = Dispatch.of(chosen.long(), down.weight.shape[0])
    z = _project(dispatch.scatter(x), gate_up, dispatch)
    gated = activate_and_mul(z, gate) if isinstance(gate, Gate) else gate(z)
    # Weighing before the last product, not after, spares keeping its k outputs per token for the backward pass.
    gated = gated * shares.flatten().gather(0, dispatch.order)[:, None].to(x.dtype)
    return dispatch.gather(_project(gated, down, dispatch))


def _project(x: Tensor, projection: Projection, dispatch: Dispatch) -> Tensor:
    weight, adapter, bias = projection
    y = _grouped(x, weight, dispatch.ends)
    if adapter is not None:
        y = y + _grouped(_grouped(x, adapter.a, dispatch.ends) * adapter.scale, adapter.b, dispatch.ends)
    return y if bias is None else y + F.embedding(dispatch.experts, bias.to(x.dtype))


def _grouped(x: Tensor, weight: Tensor | FourBit, ends: Tensor) -> Tensor:
    """Each expert's rows of x, times the transpose of its weight."""
    if isinstance(weight, FourBit):
        return _FourBitProduct.apply(x, weight, _counts(ends))
    weight = weight.to(x.dtype)
    if _has_grouped_product(x, weight):
        return F.grouped_mm(x, (weight if weight.mT.is_contiguous() else weight.contiguous()).mT, offs=ends)
    return torch.cat([rows @ matrix.T for rows, matrix in zip(x.split(_counts(ends)), weight, strict=True)])


def _has_grouped_product(x: Tensor, weight: Tensor) -> bool:
    supported = x.is_cpu or (x.is_cuda and torch.cuda.get_device_properties(x.device).major >= 8)
    aligned = all(size * x.element_size() % 16 == 0 for size in weight.shape[1:])
    return supported and aligned and x.dtype != torch.float64 and len(x) > 0


def _counts(ends: Tensor) -> list[int]:
    return ends.diff(prepend=ends.new_zeros(1)).tolist()


class _FourBitProduct(torch.autograd.Function):
    """Unpacks one expert at a time, and again in the backward pass, where autograd would keep them all."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: FourBit, counts: list[int]) -> Tensor:
        ctx.weight, ctx.counts = weight, counts
        return _by_expert(x, weight, counts, backward=False)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        return _by_expert(dy, ctx.weight, ctx.counts, backward=True), None, None


def _by_expert(x: Tensor, weight: FourBit, counts: list[int], backward: bool) -> Tensor:
    y = x.new_empty(len(x), weight.shape[2 if backward else 1])
    for expert, (rows, out) in enumerate(zip(x.split(counts), y.split(counts), strict=True)):
        if len(rows):
            matrix = weight.part(expert).unpacked().to(x.dtype)
            out.copy_(rows @ (matrix if backward else matrix.T))
    return y
