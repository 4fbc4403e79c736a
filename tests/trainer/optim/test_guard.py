"""The guard around each optimiser, against plain torch.optim in float64."""

import copy
import math

import pytest
import torch

from areno.recipe.schema import Train
from areno.recipe.values import alternatives
from areno.trainer.optim import OPTIMIZERS, Choice
from areno.trainer.optim.guard import GuardedOptimizer

PLAIN = {"adamw": torch.optim.AdamW, "sgd": torch.optim.SGD, "rmsprop": torch.optim.RMSprop}


def test_the_table_has_every_name_that_a_recipe_takes():
    assert list(OPTIMIZERS) == list(alternatives(Train.model_fields["optimizer"].annotation))


@pytest.mark.parametrize("name", PLAIN)
def test_it_clips_and_skips_and_its_state_resumes(name, device, monkeypatch):
    """RMSprop stands for a new line in the table, of an optimiser that cannot skip on the device."""
    monkeypatch.setitem(OPTIMIZERS, "rmsprop", Choice(lambda groups, settings: torch.optim.RMSprop(groups), None))
    model, settings = torch.nn.Linear(5, 3, device=device), Train.model_construct(optimizer=name, weight_decay=0.1)
    truth, guard = copy.deepcopy(model).double(), GuardedOptimizer(model, settings, torch.float32)
    plain = PLAIN[name](
        [{"params": truth.weight, "weight_decay": 0.1}, {"params": truth.bias, "weight_decay": 0}], 0.05
    )

    for size in (5, math.inf, 0.01, math.nan, 2):
        for weight, other in zip(model.parameters(), truth.parameters(), strict=True):
            other.grad = weight.grad.copy_(size * torch.randn_like(weight)).double()
        guard.step(torch.ones((), device=device), lr=0.05)
        if math.isfinite(size):
            torch.nn.utils.clip_grad_norm_(truth.parameters(), 1.0)
            plain.step()
        torch.testing.assert_close(model.state_dict(), truth.state_dict(), check_dtype=False, rtol=1e-5, atol=1e-6)

        saved, model = guard.state(), torch.nn.Linear(5, 3, device=device)
        guard = GuardedOptimizer(model, settings, torch.float32)
        for key, tensor in guard.state().items():
            tensor.data.copy_(saved[key])
        guard.reset_counts()
