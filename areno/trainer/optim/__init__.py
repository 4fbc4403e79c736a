"""The update of the weights: a `torch.optim.Optimizer`, under the one guard in `guard.py`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from areno.recipe.schema import Train
from areno.trainer.optim import compact

Make = Callable[[list[dict[str, Any]], Train], torch.optim.Optimizer]
"""From groups of named weights, each with its weight decay. The learning rate is set before each step."""


class Choice(NamedTuple):
    for_float32: Make
    """Where all weights are in float32."""
    for_any: type[compact.Descent]
    """Its `state_for` tells the estimate of a run's memory what either keeps."""


def _adamw(groups: list[dict[str, Any]], settings: Train) -> torch.optim.Optimizer:
    first, second = settings.betas
    return torch.optim.AdamW(groups, betas=(first, second), fused=True)


OPTIMIZERS = {
    "adamw": Choice(_adamw, compact.AdamW),
    "adamw_8bit": Choice(compact.AdamW8bit, compact.AdamW8bit),
    "muon": Choice(compact.Muon, compact.Muon),
    "sgd": Choice(lambda groups, settings: torch.optim.SGD(groups, fused=True), compact.Descent),
}
"""By the value of `train.optimizer`."""


def projection_weights(model: Any) -> set[Tensor]:
    """The matrices of the blocks' linear layers, their adapters and experts. Not the embeddings or the head."""
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    linear = {layer.weight for layer in model.modules() if isinstance(layer, nn.Linear | Conv1D)}
    stacks = {weight for name, weight in model.named_parameters() if weight.ndim == 3 and "experts" in name}
    return (linear | stacks) - set(head.parameters() if head else ())


def state_bytes(model: Any, settings: Train) -> int:
    """What the optimiser would keep for a model on the meta device."""
    state_for, projections = OPTIMIZERS[settings.optimizer].for_any.state_for, projection_weights(model)
    states = (state_for(weight, weight in projections) for weight in model.parameters() if weight.requires_grad)
    return sum(tensor.nbytes for state in states for tensor in state.values())
