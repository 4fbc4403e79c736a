"""All of a Gated DeltaNet mixer between its two projections, as one node of the graph: convolution, rule, gated norm.

The kernels are those of the three public ops. Joined, they read slices of the projection and write their gradients
straight into slices of its gradient. The convolution's output is the largest tensor and the cheapest to find, so the
backward pass finds it again instead of keeping it.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from areno.ops.attention.documents import Documents, tiles_of
from areno.ops.backend import dense
from areno.ops.convolution import kernels, tile_kernels
from areno.ops.delta_rule import fused, gates
from areno.ops.delta_rule.fused import Chunks, Operands
from areno.ops.delta_rule.layout import Layout
from areno.ops.delta_rule.reference import Options
from areno.ops.gated_norm import kernels as gated_norm
from areno.ops.gated_norm.reference import Norm
from areno.ops.picks import pick


class FusedMixer(torch.autograd.Function):
    """`projected` follows the `Layout`, and `ba` is [b, l, 2 h].

    `taps` is the convolution's weight, [channels, width]. `weight` is the norm's, [dv], the same for every head.
    Where the documents are trees, `ba` is by slot (`areno.ops.branches`), and so is all from the convolution to o.
    """

    @staticmethod
    def forward(
        ctx: Any, projected: Tensor, ba: Tensor, taps: Tensor, A_log: Tensor, dt_bias: Tensor, weight: Tensor,
        documents: Documents | None, layout: Layout, norm: Norm,
    ) -> Tensor:  # fmt: skip
        projected, ba, taps, A_log, dt_bias, weight = map(dense, (projected, ba, taps, A_log, dt_bias, weight))
        trees = tiles_of(documents)
        if documents is None or trees:  # these share the kernels of packed rows, which halves what a run has to compile
            seq_idx = starts = ba.new_zeros(ba.shape[:2], dtype=torch.int32)
        else:
            seq_idx, starts = documents.seq_idx, documents.starts
        ctx.convolution = tile_kernels if trees else kernels
        longest = documents.longest if documents else projected.shape[1]
        (raw, z), (b, a) = layout.split(projected), ba.chunk(2, 2)
        g, beta = gates.forward(b, a, A_log, dt_bias)
        given = Operands(*layout.heads(ctx.convolution.forward(raw, taps, None, trees or seq_idx, True)), g, beta)
        options = Options(layout.dk**-0.5, normalize_qk=True)
        o, chunks = fused.forward(ctx, given, starts, longest, options, None, trees)
        o = pick(o.flatten(2), trees.collected) if trees else o.flatten(2)
        ctx.save_for_backward(projected, ba, taps, A_log, dt_bias, weight, seq_idx, starts, g, beta, o, *chunks)
        ctx.layout, ctx.norm = layout, norm
        return gated_norm.forward(o, z, weight, norm)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        projected, ba, taps, A_log, dt_bias, weight, seq_idx, starts, g, beta, o, *chunks = ctx.saved_tensors
        layout, trees, wanted = ctx.layout, ctx.trees, ctx.needs_input_grad
        d_projected, d_ba = torch.empty_like(projected), torch.empty_like(ba)
        (raw, z), (d_raw, dz) = layout.split(projected), layout.split(d_projected)
        (_, a), (db, da) = ba.chunk(2, 2), d_ba.chunk(2, 2)

        do, d_weight = gated_norm.backward(o, z, weight, ctx.norm, upstream, dz, wanted[5])
        do = pick(do.view(o.shape), trees.spread) if trees else do
        qkv = ctx.convolution.forward(raw, taps, None, trees or seq_idx, True)
        d_qkv = torch.empty_like(qkv)
        (q, k, v), into = layout.heads(qkv), Operands(*layout.heads(d_qkv))
        d = fused.backward(ctx, Operands(q, k, v, g, beta), starts, Chunks(*chunks), do.view(v.shape), None, into)
        d_taps, _ = ctx.convolution.backward(raw, taps, None, trees or seq_idx, True, d_qkv, d_raw, wanted[2])
        gates.backward(a, A_log, dt_bias, beta, d.g, d.beta, db, da)
        dA_log = (d.g * g).sum((0, 1)) if wanted[3] else None
        d_bias = da.sum((0, 1), dtype=torch.float32) if wanted[4] else None
        return d_projected, d_ba, d_taps, dA_log, d_bias, d_weight, None, None, None
