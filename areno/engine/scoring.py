"""The log-probabilities of chosen tokens: the one thing that every training method asks of a model."""

from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from areno.engine.registry import plugin_for, unwrapped
from areno.layers.head import Head, weighted
from areno.layers.role import role_of
from areno.ops.backend import widen
from areno.ops.logprobs.reference import IGNORED


class Scores(NamedTuple):
    logprobs: Tensor
    """float32 [N], and 0 where the target is -100. Under `summed`, [1]: their sum."""
    auxiliary_loss: Tensor | None
    """What the model adds to a mean loss, such as its router's balancing loss."""


def score(
    model: Any,
    input_ids: Tensor,
    *,
    position_ids: Tensor | None = None,
    attention_mask: Tensor | None = None,
    rows: Tensor,
    targets: Tensor,
    summed: bool = False,
    temperature: float = 1.0,
) -> Scores:
    """How likely each of `targets` [N] is after the token at each of `rows` [N], an index into the flat `input_ids`.

    A patched model forms no logits and does not wait for the host. Any other runs its own forward.
    """
    root = unwrapped(model)
    inputs = {"input_ids": input_ids, "position_ids": position_ids, "attention_mask": attention_mask}
    head, plugin = role_of(root), plugin_for(root.config)
    find_auxiliary_loss = plugin and plugin.head.auxiliary_loss
    trained = _trained(input_ids, rows, targets) if find_auxiliary_loss else None
    if isinstance(head, Head):
        outputs, auxiliary_loss = head.run_backbone(root, inputs, trained)
        hidden = outputs.last_hidden_state.flatten(0, 1).index_select(0, rows)
        logprobs = head.logprobs(root, hidden, targets, summed, temperature)
        return Scores(logprobs[None] if summed else logprobs, weighted(root, auxiliary_loss))

    outputs = model(**inputs, use_cache=False)
    logits = widen(outputs.logits.flatten(0, 1).index_select(0, rows))
    logprobs = -F.cross_entropy(logits if temperature == 1 else logits / temperature, targets, reduction="none")
    auxiliary_loss = find_auxiliary_loss(root, outputs, inputs, trained) if find_auxiliary_loss else None
    return Scores(logprobs.sum()[None] if summed else logprobs, weighted(root, auxiliary_loss))


def _trained(input_ids: Tensor, rows: Tensor, targets: Tensor) -> Tensor:
    """[B · T]: whether each token is among the `rows` that have a target."""
    return rows.new_zeros(input_ids.numel()).index_add_(0, rows, (targets != IGNORED).long()) > 0
