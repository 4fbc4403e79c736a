"""What training methods ask of a model: a few numbers for each trained token, without the full logits."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from areno.engine.registry import plugin_for, unwrapped
from areno.layers.attention.scaled_rope import rope_by_document
from areno.layers.head import Head, divergence_from, target_entropy, target_logprobs, weighted
from areno.layers.reads import with_reads
from areno.layers.role import role_of
from areno.ops.attention.documents import Documents
from areno.ops.backend import widen
from areno.ops.logprobs.divergence import Predictions
from areno.ops.logprobs.reference import IGNORED, Kind
from areno.ops.picks import pick


class Teacher(NamedTuple):
    """A frozen model that reads the same batches, and which divergence from it is wanted."""

    model: Any
    divergence: Kind


@dataclass(frozen=True, kw_only=True)
class Needs:
    """What an objective wants in its `scores`, as in `needs = areno.Needs(entropy=True)`."""

    summed: bool = False
    """Whether the sum of the log-probabilities is enough in training, which is cheaper than each of them."""
    entropy: bool | Literal["detached"] = False
    """Whether to compute `scores.entropy`. With a gradient it takes the head's product again, but not "detached"."""
    temperature: float = 1.0
    """Divides the logits."""
    float32_logits: bool = False
    """Whether `scores.logprobs` come from logits that are not rounded to half precision, as the sampler's do."""
    teacher: Teacher | None = None
    """Internal. With one, the gradient goes through `scores.divergence`, and `scores.logprobs` is only to be read."""


class Scores(NamedTuple):
    """In float32, for N targets. Each is 0 where the target is -100, and None unless it was asked for."""

    logprobs: Tensor
    """[N]: of each target. Under `Needs.summed`, [1]: their sum."""
    entropy: Tensor | None = None
    """[N]: of the distribution from which each target is predicted."""
    auxiliary_loss: Tensor | None = None
    """What the model itself adds to a mean loss, such as its router's balancing loss."""
    divergence: Tensor | None = None
    """[1]: from the teacher's distributions, summed over the targets."""


def score(
    model: Any, inputs: Mapping[str, Any], documents: Documents, predictors: Tensor, targets: Tensor, needs: Needs
) -> Scores:
    """Runs the model on `inputs`, and scores each of `targets` [N] after its token among `predictors` [N].

    Those index the flattened [B * T] tokens. A patched model forms no logits and does not wait for the host. Any other
    runs its own forward.
    """
    # The teacher goes first, so that its activations are gone before the student's pile up.
    teacher, temperature, divergence, entropy = needs.teacher, needs.temperature, None, None
    taught = teacher and _predictions(teacher.model, inputs, documents, predictors, targets, temperature)

    root, inputs = unwrapped(model), _inputs(model, inputs, documents, predictors, targets)
    head, plugin = role_of(root), plugin_for(root.config)
    outputs, states = _forward(model, inputs, documents, predictors)
    if isinstance(head, Head):
        if teacher and taught:
            divergence, logprobs = head.divergence(root, states, targets, taught, teacher.divergence, temperature)
        else:
            logprobs, entropy = _from_head(head, root, states, targets, needs)
    else:
        logits = widen(states) if temperature == 1 else widen(states) / temperature
        logprobs = target_logprobs(logits, targets).sum() if needs.summed else target_logprobs(logits, targets)
        if needs.entropy:
            entropy = target_entropy(logits.detach() if needs.entropy == "detached" else logits, targets)
        if teacher and taught:
            divergences = divergence_from(taught, teacher.divergence, logits, taught.states)
            divergence = (divergences * (targets != IGNORED)).sum()

    auxiliary_loss = None
    if plugin and plugin.head.auxiliary_loss:
        trained = predictors.new_zeros(documents.starts.numel()).index_add_(0, predictors, (targets != IGNORED).long())
        auxiliary_loss = weighted(root, plugin.head.auxiliary_loss(root, outputs, inputs, documents, trained > 0))
    divergence = None if divergence is None else divergence.reshape(1).clone()  # FSDP warns of a view
    return Scores(logprobs[None] if needs.summed else logprobs, entropy, auxiliary_loss, divergence)


def _from_head(head: Head, root: Any, states: Tensor, targets: Tensor, needs: Needs) -> tuple[Tensor, Tensor | None]:
    """The log-probabilities, and the entropies if they are needed."""
    detached = widen(states.new_empty(len(targets))) if needs.entropy == "detached" else None
    logprobs = head.logprobs(root, states, targets, needs.summed, needs.temperature, needs.float32_logits, detached)
    if detached is not None:
        return logprobs, detached * (targets != IGNORED)
    return logprobs, head.in_chunks(target_entropy, root, states, targets, needs.temperature) if needs.entropy else None


def _inputs(
    model: Any, inputs: Mapping[str, Any], documents: Documents, predictors: Tensor, targets: Tensor
) -> Mapping[str, Any]:
    """Only a fused backbone knows the keyword `documents`."""
    root = unwrapped(model)
    plugin, layers = plugin_for(root.config), getattr(root.get_decoder(), "layers", None)
    if not (plugin and role_of(root.get_submodule(plugin.head.backbone))):
        return inputs
    if layers and not getattr(root.config.get_text_config(), "output_router_logits", False):  # which count all tokens
        documents = with_reads(documents, layers[-1], predictors, targets != IGNORED)
    return {**inputs, "documents": documents}


def _forward(model: Any, inputs: Mapping[str, Any], documents: Documents, predictors: Tensor) -> tuple[Any, Tensor]:
    """The outputs, and at the predictors the last hidden states or, where the head is not fused, the logits."""
    root = unwrapped(model)
    with rope_by_document(root.get_decoder(), inputs, documents):  # also where the backbone is not fused
        if isinstance(head := role_of(root), Head):
            outputs = head.run_backbone(root, inputs)
            return outputs, _at_predictors(outputs.last_hidden_state, documents, predictors)
        outputs = model(**inputs, use_cache=False)
        return outputs, _at_predictors(outputs.logits, documents, predictors)


def _at_predictors(x: Tensor, documents: Documents, predictors: Tensor) -> Tensor:
    """In a tree one token may predict several, whose gradients have to be added in a fixed order."""
    if documents.branches:
        return pick(x, documents.branches.predictors)[0]
    return x.flatten(0, 1).index_select(0, predictors)


@torch.no_grad()
def _predictions(
    model: Any, inputs: Mapping[str, Any], documents: Documents, predictors: Tensor, targets: Tensor, temperature: float
) -> Predictions:
    root, inputs = unwrapped(model), _inputs(model, inputs, documents, predictors, targets)
    _, states = _forward(model, inputs, documents, predictors)
    if isinstance(head := role_of(root), Head):
        return head.predictions(root, states, temperature)
    return Predictions(states, nn.Identity(), states.shape[-1], 1 / temperature)
