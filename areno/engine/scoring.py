"""What training methods ask of a model: a few numbers for each trained token, without the full logits."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from areno.engine.registry import plugin_for, unwrapped
from areno.layers.head import Head, target_entropy, target_logprobs, weighted
from areno.layers.role import role_of
from areno.layers.scaled_rope import rope_by_document
from areno.ops.attention.documents import Documents
from areno.ops.backend import widen
from areno.ops.logprobs.reference import IGNORED


@dataclass(frozen=True, kw_only=True)
class Needs:
    """What an objective wants in its `scores`, as in `needs = areno.Needs(entropy=True)`."""

    summed: bool = False
    """Whether the sum of the log-probabilities is enough in training, which is cheaper than each of them."""
    entropy: bool = False
    """Whether to compute `scores.entropy`, which takes the head's product again."""
    temperature: float = 1.0
    """Divides the logits."""


class Scores(NamedTuple):
    """In float32, for N targets. Each is 0 where the target is -100, and None unless it was asked for."""

    logprobs: Tensor
    """[N]: of each target. Under `Needs.summed`, [1]: their sum."""
    entropy: Tensor | None = None
    """[N]: of the distribution from which each target is predicted."""
    auxiliary_loss: Tensor | None = None
    """What the model itself adds to a mean loss, such as its router's balancing loss."""


def score(
    model: Any, inputs: Mapping[str, Any], documents: Documents, predictors: Tensor, targets: Tensor, needs: Needs
) -> Scores:
    """Runs the model on `inputs`, and scores each of `targets` [N] after its token among `predictors` [N].

    Those index the flattened [B * T] tokens. A patched model forms no logits and does not wait for the host. Any other
    runs its own forward.
    """
    root = unwrapped(model)
    head, plugin = role_of(root), plugin_for(root.config)
    if plugin and role_of(root.get_submodule(plugin.head.backbone)):
        inputs = {**inputs, "documents": documents}  # only a fused backbone knows this keyword

    by_document = rope_by_document(root.get_decoder(), inputs, documents)  # also where the backbone is not fused
    if isinstance(head, Head):
        with by_document:
            outputs = head.run_backbone(root, inputs)
        hidden = outputs.last_hidden_state.flatten(0, 1).index_select(0, predictors)
        logprobs = head.logprobs(root, hidden, targets, needs.summed, needs.temperature)
        entropy = head.in_chunks(target_entropy, root, hidden, targets, needs.temperature) if needs.entropy else None
    else:
        with by_document:
            outputs = model(**inputs, use_cache=False)
        logits = widen(outputs.logits.flatten(0, 1).index_select(0, predictors))
        logits = logits if needs.temperature == 1 else logits / needs.temperature
        logprobs = target_logprobs(logits, targets).sum() if needs.summed else target_logprobs(logits, targets)
        entropy = target_entropy(logits, targets) if needs.entropy else None

    auxiliary_loss = None
    if plugin and plugin.head.auxiliary_loss:
        trained = predictors.new_zeros(documents.starts.numel()).index_add_(0, predictors, (targets != IGNORED).long())
        auxiliary_loss = weighted(root, plugin.head.auxiliary_loss(root, outputs, inputs, documents, trained > 0))
    return Scores(logprobs[None] if needs.summed else logprobs, entropy, auxiliary_loss)
