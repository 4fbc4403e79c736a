"""Proves on the user's own model that nothing crosses from one packed document into the next."""

from typing import Any

import torch
from torch import Tensor

from areno.engine.probe import precision, quietly, some_tokens, tolerance_for
from areno.engine.registry import unwrapped
from areno.engine.scoring import Needs, score
from areno.ops.attention.documents import Documents

LENGTHS = (13, 3, 120)
"""A document shorter than a convolution, and one that reaches over the edges of chunks and compressed blocks."""


def packing_leak(model: Any) -> str | None:
    """Why this model, patched or not, cannot take packed rows. None if it can.

    The last document must score as it does alone, and its score must have no gradient in the documents before it.
    The second test sees a leak far below the rounding of half precision.
    """
    root = unwrapped(model)
    ids, start = some_tokens(root, sum(LENGTHS)), sum(LENGTHS[:-1])
    positions = torch.cat([torch.arange(length) for length in LENGTHS])[None].to(ids.device)
    embeddings: list[Tensor] = []

    def tap(module: Any, args: Any, output: Tensor) -> Tensor:
        embeddings.append(output.detach().requires_grad_())
        return embeddings[-1].clone()

    def last_document(ids: Tensor, positions: Tensor) -> Tensor:
        rows = torch.arange(ids.shape[1] - LENGTHS[-1], ids.shape[1] - 1, device=ids.device)
        inputs = {"input_ids": ids, "position_ids": positions}
        return score(model, inputs, Documents.from_positions(positions), rows, ids[0, rows + 1], Needs()).logprobs

    with quietly(root), root.get_input_embeddings().register_forward_hook(tap):
        try:
            packed = last_document(ids, positions)
        except (ValueError, TypeError) as error:
            return f"the model does not take packed rows ({error})"
        gradient = torch.autograd.grad(packed.mean(), embeddings[0])[0][0].float().abs()
        with torch.no_grad():
            alone = last_document(ids[:, start:], positions[:, start:])
    if gradient[:start].max() > (1e-5 if precision(root) == torch.float32 else 1e-3) * gradient[start:].max():
        return "some of its layers carry information from one packed document into the next"
    if (packed - alone).abs().mean() > tolerance_for(root) / 2 * alone.std():
        return "a packed document does not give the result that it gives alone"
    return None
