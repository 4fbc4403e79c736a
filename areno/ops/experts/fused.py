"""The routed experts in four grouped products, two each way. For a row with expert e, token t and share s:

    z = x[t] W1ᵀ + (x[t] A1ᵀ) B1ᵀ + bias     h = s · gate(z)     y[t] += h W2ᵀ + (h A2ᵀ) B2ᵀ

No product needs a copy of x or of dy for each row: it reads the token's own line. The backward pass keeps z, the thin
products with A, and h if the last projection trains.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from areno.ops.activation import Gate
from areno.ops.backend import dense
from areno.ops.experts.four_bit import FourBit
from areno.ops.experts.kernels.gradients import outer, transposed
from areno.ops.experts.kernels.product import Product
from areno.ops.experts.kernels.rows import Rows, sort_rows
from areno.ops.experts.kernels.tiling import Tiling, tiling_for
from areno.ops.experts.projection import Projection
from areno.ops.sums import sum_parts


def fused_mlp(x: Tensor, chosen: Tensor, shares: Tensor, gate_up: Projection, down: Projection, gate: Gate) -> Tensor:
    tiling = tiling_for(x, isinstance(down.weight, FourBit))
    plan = _Plan(sort_rows(chosen, down.weight.shape[0], tiling.rows), tiling, gate, torch.is_grad_enabled())
    y, last = _Mlp.apply(plan, x.contiguous(), shares.contiguous(), dense(gate_up.bias), *_flat(gate_up), *_flat(down))
    # A checkpointed layer's second run stops once all is saved. The last product comes after that, and so is spared.
    sum_parts(last.result(to_choices=True), plan.rows.k, y)
    return y


class _Plan(NamedTuple):
    rows: Rows
    tiling: Tiling
    gate: Gate
    differentiated: bool


def _flat(projection: Projection) -> tuple[Any, ...]:
    """The weight, A, B and the scale. Autograd sees only the tensors that are arguments themselves."""
    return projection.weight, *(projection.adapter or (None, None, 1.0))


class _Linear(NamedTuple):
    """A projection as the kernels read it: in the dtype of x, with the adapter's scale in b."""

    weight: Any
    a: Any
    b: Any
    scale: float
    reads_tokens: bool
    """The first projection reads tokens and gives rows. The second reads rows, and its results are summed by token."""

    @classmethod
    def of(cls, flat: tuple[Any, ...], dtype: torch.dtype, reads_tokens: bool) -> "_Linear":
        weight, a, b, scale = flat
        if a is not None:  # PEFT holds B as [out, rank, experts]
            a, b = a.to(dtype), transposed(b.permute(1, 2, 0).flatten(0, 1), scale, dtype).view(b.shape)
        return cls(weight if isinstance(weight, FourBit) else weight.to(dtype), a, b, scale, reads_tokens)

    def tensors(self) -> tuple[Tensor | None, ...]:
        return self.weight if isinstance(self.weight, Tensor) else None, self.a, self.b

    def with_tensors(self, weight: Tensor | None, a: Tensor | None, b: Tensor | None) -> "_Linear":
        return self._replace(weight=self.weight if isinstance(self.weight, FourBit) else weight, a=a, b=b)

    def product(self, x: Tensor, plan: _Plan, backward: bool) -> Product:
        """Ready to launch: the product with the adapter's first factor is done."""
        product = Product(plan.rows, plan.tiling.product, x, self.weight, backward, self.reads_tokens != backward)
        if self.a is None:
            return product
        first, second = (self.b, self.a) if backward else (self.a, self.b)
        return product._replace(low=product._replace(tile=plan.tiling.thin, weight=first).result(), factor=second)

    def gradients(
        self, x: Any, low: Any, dy: Tensor, dlow: Any, plan: _Plan, dtypes: list[torch.dtype | None]
    ) -> list[Tensor | None]:
        """For each value of `_flat`, its gradient in that dtype, or None where the dtype is."""
        rows, tiling, dweight, da, db = plan.rows, plan.tiling, None, None, None
        if dtypes[0]:
            dweight = torch.empty_like(self.weight, dtype=dtypes[0])
            left, right, out = (x, dy, dweight.mT) if self.reads_tokens else (dy, x, dweight)
            outer(left, right, rows, tiling.gradient, out, from_tokens=True)
        if dtypes[1]:
            da = x.new_empty(self.a.shape, dtype=dtypes[1])
            outer(x, dlow, rows, tiling.thin_gradient, da.mT, from_tokens=self.reads_tokens)
        if dtypes[2]:
            db = dy.new_empty(self.b.shape, dtype=torch.float32)
            outer(dy, low, rows, tiling.thin_gradient, db, from_tokens=not self.reads_tokens)
            db = transposed(db.flatten(1), self.scale, dtypes[2]).T.unflatten(1, db.shape[1:])
        return [dweight, da, db, None]


class _Mlp(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, plan: _Plan, x: Tensor, shares: Tensor, bias: Tensor | None, *flat: Any
    ) -> tuple[Tensor, Product]:
        """y, which the caller has yet to fill, and the product for that."""
        gate_up, down = (
            _Linear.of(flat[:4], x.dtype, reads_tokens=True),
            _Linear.of(flat[4:], x.dtype, reads_tokens=False),
        )
        first = gate_up.product(x, plan, backward=False)._replace(bias=bias)
        h, z = first.gated(shares, plan.gate, keep=plan.differentiated)
        second = down.product(h, plan, backward=False)

        given: tuple[Any, ...] = (bias, *flat)
        dtypes = [
            value.dtype if wanted else None for value, wanted in zip(given, ctx.needs_input_grad[3:], strict=True)
        ]
        ctx.plan, ctx.dtypes = plan, (dtypes[0], dtypes[1:5], dtypes[5:])
        # Only the gradients of a weight and of A need the projection's input.
        inputs = [value if any(wanted[:2]) else None for value, wanted in zip((x, h), ctx.dtypes[1:], strict=True)]
        # Checkpointing frees only what goes through `save_for_backward`, so the casts of the weights go there too.
        ctx.linears = [linear.with_tensors(None, None, None) for linear in (gate_up, down)]
        ctx.save_for_backward(*inputs, shares, z, first.low, second.low, *gate_up.tensors(), *down.tensors())
        return torch.empty_like(x), second

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor, _: None) -> tuple[Tensor | None, ...]:
        x, h, shares, z, low1, low2, *tensors = ctx.saved_tensors
        gate_up, down = ctx.linears[0].with_tensors(*tensors[:3]), ctx.linears[1].with_tensors(*tensors[3:])
        bias_dtype, gate_up_dtypes, down_dtypes = ctx.dtypes
        plan, dy, dx, dbias = ctx.plan, dy.contiguous(), None, None

        second = down.product(dy, plan, backward=True)
        dz, dshares = second.gate_gradients(shares, plan.gate, z)
        of_down = down.gradients(h, low2, dy, second.low, plan, down_dtypes)
        first = gate_up.product(dz, plan, backward=True)
        if ctx.needs_input_grad[1]:
            dx = torch.empty_like(dy)
            sum_parts(first.result(to_choices=True), plan.rows.k, dx)
        of_gate_up = gate_up.gradients(x, low1, dz, first.low, plan, gate_up_dtypes)
        if bias_dtype:
            dbias, ones = dz.new_empty(len(plan.rows.spans), dz.shape[1], dtype=bias_dtype), dz.new_ones(len(dz), 1)
            outer(dz, ones, plan.rows, plan.tiling.thin_gradient, dbias[..., None], from_tokens=False)
        return None, dx, dshares, dbias, *of_gate_up, *of_down
