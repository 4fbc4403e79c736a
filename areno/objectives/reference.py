"""The frozen starting policy, which DPO, KTO and GRPO measure the trained one against."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule


def disable_dropout(model: nn.Module) -> None:
    """A ratio of two policies' probabilities is 1 at the start only if neither is noisy."""
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        for name, value in vars(module).items():
            if isinstance(value, float) and name.endswith(("dropout", "dropout_p", "jitter_noise")):
                setattr(module, name, 0.0)


def sum_dtype(logprobs: Tensor) -> torch.dtype:
    """An answer's log-probability is in the hundreds, and what counts is its small difference from the reference's."""
    return torch.float32 if logprobs.is_mps else torch.float64


class StartingWeights:
    """A copy of what trains: a few megabytes for an adapter, new or not. The frozen weights need none."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._drop_gathered_weights()
        self._pairs = [(weight, weight.detach().clone()) for weight in model.parameters() if weight.requires_grad]

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Inside, the model is the one that the run started with."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    @torch.no_grad()
    def _swap(self) -> None:
        # In place, because the optimiser and CUDA graphs hold on to these tensors.
        self._drop_gathered_weights()
        for weight, other in self._pairs:
            held = weight.clone()
            weight.copy_(other)
            other.copy_(held)

    def _drop_gathered_weights(self) -> None:
        """FSDP keeps some weights whole after a forward pass, and would go on using those."""
        for module in self._model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()
