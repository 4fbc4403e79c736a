"""Proves on the user's own model that nothing crosses from one packed document into the next.

Two tests look at the last document of a packed row:

1. Its score must have no gradient in the documents before it. A zero is exact in every precision, so this finds a
   leak that is far smaller than the rounding of bfloat16.
2. It must give the hidden states that it gives when it opens a row of its own. This finds the faults that have no
   gradient, such as a wrong position or a leak through token ids.

Both judge the model one block at a time (`blocks.py`), on the weights and kernels that will train. They cost two
forward passes and one backward pass over 136 tokens, and no weight is copied.
"""

from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from areno.engine.blocks import after_each_block
from areno.engine.probe import quietly, some_tokens, tolerance_for
from areno.engine.registry import unwrapped
from areno.engine.scoring import Needs, score
from areno.ops.attention.documents import Documents

LENGTHS = (13, 3, 120)
"""A document shorter than a convolution, and one that reaches over the edges of chunks and compressed blocks."""
START, LAST, TOKENS = sum(LENGTHS[:-1]), LENGTHS[-1], sum(LENGTHS)


def packing_leak(model: Any) -> str | None:
    """Why this model, patched or not, cannot take packed rows. None if it can."""
    root = unwrapped(model)
    ids = some_tokens(root, START + TOKENS)
    with quietly(root):
        try:
            outputs, shares = _run_packed(model, ids[:, :TOKENS])
        except (ValueError, TypeError) as error:
            return f"the model does not take packed rows ({error})"
        if torch.stack(shares).gt(rounding_share(root)).any():
            return "some of its layers carry information from one packed document into the next"
        gaps = _run_alone(model, ids[:, START:], outputs)
    tolerance = tolerance_for(root) / 5  # the probe's is wider, as it compares two implementations and their gradients
    for path, gap in gaps:
        if gap > tolerance:
            return f"a packed document does not give the result that it gives alone: {path} is {gap:.1%} off"
    return None


def rounding_share(root: Any) -> float:
    """The share of a gradient that rounding may leave in earlier documents. It is the same for every dtype.

    Attention and convolutions leave none. The backward pass of a scan cancels two float32 sums at a border, and then
    multiplies what is left by the decay rate A.
    """
    rates = [float(p.detach().float().max().exp()) for name, p in root.named_parameters() if name.endswith("A_log")]
    return 3e-6 * max([1.0, *rates])


def _run_packed(model: Any, ids: Tensor) -> tuple[deque[Tensor], list[Tensor]]:
    """Each block's output for the last document, and the share of that output's gradient that lies before it."""
    outputs: deque[Tensor] = deque()
    shares: list[Tensor] = []
    embeddings: list[Tensor] = []

    def start_graph(module: nn.Module, args: Any, output: Tensor) -> Tensor:
        embeddings.append(output.detach().requires_grad_())
        return embeddings[-1].clone()

    def record(path: str, hidden: Tensor) -> Tensor:
        outputs.append(hidden.detach()[:, START:].cpu().clone())
        if hidden.requires_grad:
            hidden.register_hook(measure)
        return hidden

    def measure(gradient: Tensor) -> Tensor:
        """The next block starts afresh: with exact zeros, and at a scale that float16 neither overflows nor loses."""
        size = gradient[:, START:].abs().max().float().clamp_min(1e-30)
        shares.append(gradient[:, :START].abs().max() / size)
        return torch.cat([torch.zeros_like(gradient[:, :START]), (gradient[:, START:].float() / size).to(gradient)], 1)

    root, positions = unwrapped(model), torch.cat([torch.arange(length) for length in LENGTHS])
    with root.get_input_embeddings().register_forward_hook(start_graph), _after_each_block(root, record):
        logprobs = _logprobs(model, ids, positions, START)
    torch.autograd.grad(logprobs.sum(), embeddings[0])
    return outputs, shares


@torch.no_grad()
def _run_alone(model: Any, ids: Tensor, packed_outputs: deque[Tensor]) -> list[tuple[str, float]]:
    """How far each block's output is from its packed one, which then takes its place.

    The document runs on to the length of the packed row, so that both rows get the same matrix kernels.
    """
    gaps = []

    def compare(path: str, hidden: Tensor) -> Tensor:
        packed = packed_outputs.popleft().to(hidden.device)
        gaps.append((path, _gap(packed[0].float().flatten(1), hidden[0, :LAST].float().flatten(1))))
        return torch.cat([packed, hidden[:, LAST:]], 1)

    root = unwrapped(model)
    limit = getattr(root.config.get_text_config(), "max_position_embeddings", None) or TOKENS
    with _after_each_block(root, compare):
        _logprobs(model, ids, torch.arange(TOKENS) % limit, 0)
    return gaps


def _gap(packed: Tensor, alone: Tensor) -> float:
    """The relative error at the first token, where a leak is largest, or the one that a tenth of the tokens exceed.

    The worst token would not do: rounding can tip a router's near tie, and send a token to another expert.
    """
    errors = (packed - alone).norm(dim=1) / alone.norm(dim=1).clamp_min(1e-30)
    return float(torch.maximum(errors[0], errors.quantile(0.9)))


def _logprobs(model: Any, ids: Tensor, positions: Tensor, start: int) -> Tensor:
    positions, predictors = positions[None].to(ids.device), torch.arange(start, start + LAST - 1, device=ids.device)
    inputs, documents = {"input_ids": ids, "position_ids": positions}, Documents.from_positions(positions)
    return score(model, inputs, documents, predictors, ids[0, predictors + 1], Needs()).logprobs


def _after_each_block(root: Any, change: Callable[[str, Tensor], Tensor]) -> Any:
    """The embeddings count as a block here, and only hidden states [1, tokens, ...] are changed."""
    return after_each_block(
        root, lambda path, x: change(path, x) if x.shape[:2] == (1, TOKENS) else x, root.get_input_embeddings()
    )
