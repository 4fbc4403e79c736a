"""The log-probabilities of chosen tokens: the one thing that every training method asks of a model."""

from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from areno.engine.registry import plugin_for, unwrapped
from areno.layers.head import Head
from areno.layers.role import role_of
from areno.ops.backend import widen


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
    head = role_of(root)
    if isinstance(head, Head):
        outputs, auxiliary_loss = head.run_backbone(root, inputs)
        hidden = outputs.last_hidden_state.flatten(0, 1).index_select(0, rows)
        logprobs = head.logprobs(root, hidden, targets, summed, temperature)
        return Scores(logprobs[None] if summed else logprobs, auxiliary_loss)

    outputs, plugin = model(**inputs, use_cache=False), plugin_for(root.config)
    logits = widen(outputs.logits.flatten(0, 1).index_select(0, rows))
    logprobs = -F.cross_entropy(logits if temperature == 1 else logits / temperature, targets, reduction="none")
    find_auxiliary_loss = plugin and plugin.head.auxiliary_loss
    auxiliary_loss = find_auxiliary_loss(root, outputs, inputs) if find_auxiliary_loss else None
    return Scores(logprobs.sum()[None] if summed else logprobs, auxiliary_loss)
