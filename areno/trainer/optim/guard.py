"""The update of the weights: unscale, clip, step. A GPU itself decides whether to skip it, so the host never waits."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from areno import compat
from areno.recipe.schema import Train
from areno.trainer.distributed.devices import whole

ADAM: dict[str, Any] = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "amsgrad": False, "maximize": False}
SGD: dict[str, Any] = {"momentum": 0.0, "dampening": 0.0, "nesterov": False, "is_first_step": False, "maximize": False}
FIRST_LOSS_SCALE = 2.0**12
STEPS_TO_DOUBLE_SCALE = 200


class Optimizer:
    """Owns the trainable weights, which are float32. Their gradients and moments are allocated once, here.

    It calls the fused kernels of `torch.optim` itself: they can skip a step on the device, also on a weight's shards.
    """

    def __init__(self, model: nn.Module, settings: Train, dtype: torch.dtype) -> None:
        self.settings = settings
        self.weights: dict[str, Tensor] = {
            name: weight for name, weight in model.named_parameters() if weight.requires_grad
        }
        self._moments = {
            kind: {name: torch.zeros_like(weight) for name, weight in self.weights.items()}
            for kind in (("exp_avg", "exp_avg_sq") if settings.optimizer == "adamw" else ())
        }
        self._names_by_decay: dict[float, list[str]] = {}
        for name, weight in self.weights.items():
            weight.grad = torch.zeros_like(weight)
            decay = settings.weight_decay if weight.ndim > 1 else 0.0  # not for norms and biases
            self._names_by_decay.setdefault(decay, []).append(name)

        device = next(iter(self.weights.values())).device
        self._scales_loss = dtype == torch.float16
        self.loss_scale = torch.full((), FIRST_LOSS_SCALE if self._scales_loss else 1.0, device=device)
        """The factor on the loss that keeps float16 gradients from rounding to zero."""
        self._updates, self._good_steps = torch.zeros((), device=device), torch.zeros((), device=device)

    @torch.no_grad()
    def step(self, loss: Tensor, lr: float) -> dict[str, Tensor]:
        """Applies the gradients, unless they or `loss` are not finite. Gives scalars to log."""
        norms = torch.stack(compat.foreach_norm(self._gradients(self.weights)))
        norm = whole(torch.linalg.vector_norm(norms)) / self.loss_scale
        finite = (norm + loss).isfinite()
        excess = (norm / self.settings.max_grad_norm).clamp(min=1) if self.settings.max_grad_norm else 1
        self._updates += finite
        if finite.is_cuda:
            self._apply(lr=lr, grad_scale=self.loss_scale * excess, found_inf=(~finite).float())
        elif finite:  # not every other device's kernel heeds those two arguments
            compat.foreach_div_(_local(self._gradients(self.weights)), float(self.loss_scale * excess))
            self._apply(lr=lr)
        if not self._scales_loss:
            return {"grad_norm": norm}
        used = self.loss_scale.clone()
        self._adapt_scale(finite, overflowed=loss.isfinite() & ~finite)
        return {"grad_norm": norm, "loss_scale": used}

    def zero_grad(self) -> None:
        compat.foreach_zero_(_local(self._gradients(self.weights)))

    def state(self) -> dict[str, Tensor]:
        """Every tensor that training changes, itself and not a copy, under its name in a checkpoint."""
        tensors = {"updates": self._updates, "loss_scale": self.loss_scale, "good_steps": self._good_steps}
        for kind, by_name in {"weight": self.weights, **self._moments}.items():
            tensors |= {f"{kind}/{name}": tensor for name, tensor in by_name.items()}
        return tensors

    def _apply(self, **options: Any) -> None:
        for decay, names in self._names_by_decay.items():
            weights, gradients = _local([self.weights[name] for name in names]), _local(self._gradients(names))
            if self.settings.optimizer == "adamw":
                first, second = (_local([moment[name] for name in names]) for moment in self._moments.values())
                updates = [self._updates] * len(names)
                torch._fused_adamw_(
                    weights, gradients, first, second, [], updates, weight_decay=decay, **ADAM, **options
                )
            else:
                torch._fused_sgd_(weights, gradients, [], weight_decay=decay, **SGD, **options)

    def _gradients(self, names: Iterable[str]) -> list[Tensor]:
        return [self.weights[name].grad for name in names]  # type: ignore[misc]

    def _adapt_scale(self, finite: Tensor, overflowed: Tensor) -> None:
        self._good_steps.add_(1).mul_(finite)
        grow = self._good_steps >= STEPS_TO_DOUBLE_SCALE
        self._good_steps.mul_(~grow)
        self.loss_scale.mul_(torch.where(overflowed, 0.25, torch.where(grow, 2.0, 1.0))).clamp_(min=1)


def _local(tensors: list[Tensor]) -> list[Tensor]:
    """This device's shards of them, under FSDP."""
    return [tensor.to_local() for tensor in tensors] if isinstance(tensors[0], DTensor) else tensors  # type: ignore[attr-defined]
