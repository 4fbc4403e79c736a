"""Optimisers for bfloat16 weights and 8-bit moments, where torch's would round small updates away.

They take float32 weights too. See `areno.ops.update` for how the values are stored.
"""

from itertools import count
from typing import Any

import torch
from torch import Tensor

from areno import compat
from areno.ops.backend import ceil_div
from areno.ops.update import BLOCK, Rule, State, update
from areno.recipe.schema import Train


class Descent(torch.optim.Optimizer):
    """SGD, and the step of the others: each says what it keeps, and which way a weight goes."""

    def __init__(self, groups: list[dict[str, Any]], settings: Train) -> None:
        super().__init__(groups, {"betas": tuple(settings.betas)})
        self.steps = self.param_groups[0]["params"][0].new_zeros((), dtype=torch.float32)
        for group in self.param_groups:
            for weight in group["params"]:
                self.state[weight] = {"step": self.steps, **self.state_for(weight, group["is_projection"])}
        compat.offer_skip_on_device(self)

    @classmethod
    def state_for(cls, weight: Tensor, is_projection: bool) -> dict[str, Tensor]:
        """The first state of a weight, by the names that its tensors have in a checkpoint."""
        return {"remainder": _zeros(weight, torch.int8)} if weight.dtype == torch.bfloat16 else {}

    def direction(self, weight: Tensor) -> Tensor:
        assert weight.grad is not None
        return weight.grad

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        divisor, skip = compat.divisor_and_skip(self, torch.ones_like(self.steps), torch.zeros_like(self.steps))
        self.steps += 1 - skip
        salts = count()
        for group in self.param_groups:
            corrections = [1 - beta**self.steps for beta in group["betas"]]
            lr = torch.full_like(self.steps, group["lr"])
            scalars = torch.stack([lr, 1 / divisor, self.steps * (1 - skip), *corrections])
            for weight in group["params"]:
                state = State(*map(self.state[weight].get, State._fields))
                rule = Rule(group["betas"], group["weight_decay"], next(salts))
                update(weight, self.direction(weight), state, scalars, rule)


class AdamW(Descent):
    """With moments in the weight's own dtype."""

    @classmethod
    def state_for(cls, weight: Tensor, is_projection: bool) -> dict[str, Tensor]:
        return super().state_for(weight, is_projection) | {"exp_avg": _zeros(weight), "exp_avg_sq": _zeros(weight)}


class AdamW8bit(Descent):
    """With a byte for each moment. Norms and biases are too few to matter, and keep AdamW's."""

    @classmethod
    def state_for(cls, weight: Tensor, is_projection: bool) -> dict[str, Tensor]:
        if weight.ndim < 2:
            return AdamW.state_for(weight, is_projection)
        return super().state_for(weight, is_projection) | {
            "exp_avg": _zeros(weight, torch.int8),
            "exp_avg_sq": _zeros(weight, torch.uint8),
            "scales": weight.new_zeros(len(weight), ceil_div(weight.shape[1:].numel(), BLOCK), 2, dtype=torch.float32),
        }


class Muon(Descent):
    """Orthogonalised momentum for the projections, and AdamW for the rest.

    It follows `torch.optim.Muon`, which takes no stack of experts, with `adjust_lr_fn="match_rms_adamw"`: the steps are
    as large as AdamW's, so one learning rate serves both.
    """

    MOMENTUM = 0.95

    def __init__(self, groups: list[dict[str, Any]], settings: Train) -> None:
        super().__init__(groups, settings)
        compat.offer_skip_on_device(self, False)  # the momentum is updated outside the kernel

    @classmethod
    def state_for(cls, weight: Tensor, is_projection: bool) -> dict[str, Tensor]:
        if not is_projection:
            return AdamW.state_for(weight, is_projection)
        return super().state_for(weight, is_projection) | {"momentum_buffer": _zeros(weight)}

    def direction(self, weight: Tensor) -> Tensor:
        gradient, momentum = super().direction(weight), self.state[weight].get("momentum_buffer")
        if momentum is None:
            return gradient
        momentum.lerp_(gradient, 1 - self.MOMENTUM)
        ahead = gradient.lerp(momentum, self.MOMENTUM)  # Nesterov's
        return _orthogonalised(ahead).to(weight.dtype) * (0.2 * max(weight.shape[-2:]) ** 0.5)


def _orthogonalised(matrices: Tensor) -> Tensor:
    """With each singular value brought near 1, by five Newton-Schulz steps with Keller Jordan's coefficients."""
    is_tall = matrices.shape[-2] > matrices.shape[-1]
    x = matrices.bfloat16().reshape(-1, *matrices.shape[-2:])
    x = x.mT if is_tall else x
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return (x.mT if is_tall else x).reshape(matrices.shape)


def _zeros(weight: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return weight.new_zeros(weight.shape, dtype=dtype)
