"""Around any optimiser: unscale, clip, and skip what is not finite. A GPU decides that without the host."""

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from areno import compat
from areno.recipe.schema import Train
from areno.trainer.distributed.devices import whole
from areno.trainer.optim import OPTIMIZERS, projection_weights

FIRST_LOSS_SCALE = 2.0**12
STEPS_TO_DOUBLE_SCALE = 200


class GuardedOptimizer:
    """Owns the trainable weights. Their gradients and the optimiser's state are allocated here.

    Under FSDP the optimiser gets this device's shards as plain tensors, so it need not know of sharding.
    """

    @torch.no_grad()
    def __init__(self, model: nn.Module, settings: Train, dtype: torch.dtype) -> None:
        self.max_grad_norm = settings.max_grad_norm
        self.weights: dict[str, Tensor] = {
            name: weight for name, weight in model.named_parameters() if weight.requires_grad
        }
        self._shards = {name: _shard(weight) for name, weight in self.weights.items()}
        projections = projection_weights(model)
        alike: dict[tuple[float, bool], list[tuple[str, Tensor]]] = {}
        for name, weight in self.weights.items():
            weight.grad = torch.zeros_like(weight)
            decay = settings.weight_decay if weight.ndim > 1 else 0.0  # not for norms and biases
            alike.setdefault((decay, weight in projections), []).append((name, self._shards[name]))
        groups = [{"params": named, "weight_decay": key[0], "is_projection": key[1]} for key, named in alike.items()]
        choice, is_wide = OPTIMIZERS[settings.optimizer], all(w.dtype == torch.float32 for w in self.weights.values())
        self.optimizer = (choice.for_float32 if is_wide else choice.for_any)(groups, settings)

        device = next(iter(self.weights.values())).device
        self._scales_loss = dtype == torch.float16
        self.loss_scale = torch.full((), FIRST_LOSS_SCALE if self._scales_loss else 1.0, device=device)
        """The factor on the loss that keeps float16 gradients from rounding to zero."""
        self._updates, self._good_steps = torch.zeros((), device=device), torch.zeros((), device=device)
        self._allocate_state()

    @torch.no_grad()
    def step(self, loss: Tensor, lr: float) -> dict[str, Tensor]:
        """Applies the gradients, unless they or `loss` are not finite. Gives scalars to log."""
        gradients = self._shard_gradients()
        norms = torch.stack(compat.foreach_norm([weight.grad for weight in self.weights.values()], dtype=torch.float32))
        norm = whole(torch.linalg.vector_norm(norms)) / self.loss_scale
        finite = (norm + loss).isfinite()
        excess = (norm / self.max_grad_norm).clamp(min=1) if self.max_grad_norm else 1
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        if finite.is_cuda and compat.can_skip_on_device(self.optimizer):
            compat.step_on_device(self.optimizer, divisor=self.loss_scale * excess, skip=~finite)
        elif finite:
            compat.foreach_div_(gradients, float(self.loss_scale * excess))
            self.optimizer.step()
        self._updates += finite
        if not self._scales_loss:
            return {"grad_norm": norm}
        used = self.loss_scale.clone()
        self._adapt_scale(finite, overflowed=loss.isfinite() & ~finite)
        return {"grad_norm": norm, "loss_scale": used}

    @torch.no_grad()
    def zero_grad(self, *, release: bool = False) -> None:
        """In place, because CUDA graphs and DDP add to these very tensors.

        With `release` they are freed instead. The backward pass then makes each as the activations make room for it.
        """
        if release:
            self.optimizer.zero_grad()
        else:
            compat.foreach_zero_(self._shard_gradients())

    @torch.no_grad()
    def state(self) -> dict[str, Tensor]:
        """Every tensor that training changes, itself and not a copy, under its name in a checkpoint.

        The optimiser counts the steps of each weight. They are all equal, and are stored once, as `updates`.
        """
        tensors = {"updates": self._updates, "loss_scale": self.loss_scale, "good_steps": self._good_steps}
        for name, weight in self.weights.items():
            tensors[f"weight/{name}"] = weight
            for kind, kept in self.optimizer.state.get(self._shards[name], {}).items():
                if kind != "step":
                    tensors[f"{kind}/{name}"] = _sharded_like(weight, kept)
        return tensors

    def remainders(self) -> dict[Tensor, Tensor]:
        state = self.state()
        return {weight: state[key] for name, weight in self.weights.items() if (key := f"remainder/{name}") in state}

    def reset_counts(self) -> None:
        """Sets each weight's count of steps to `updates`. Call it after writing to the tensors of `state`."""
        for kept in self.optimizer.state.values():
            if "step" in kept:
                kept["step"].copy_(self._updates)

    def _allocate_state(self) -> None:
        """An optimiser makes its state in its first step, but the memory plan and a checkpoint need it before that.

        With no gradient, no decay and a learning rate of 0, that step changes nothing but its count.
        """
        groups = self.optimizer.param_groups
        decays = [group["weight_decay"] for group in groups]
        for group in groups:
            group.update(lr=0.0, weight_decay=0.0)
        self._shard_gradients()
        self.optimizer.step()
        self.reset_counts()
        for group, decay in zip(groups, decays, strict=True):
            group["weight_decay"] = decay

    def _shard_gradients(self) -> list[Tensor]:
        """Gives each shard its part of the gradient, which FSDP may have moved since the last step."""
        for weight, shard in zip(self.weights.values(), self._shards.values(), strict=True):
            if weight.grad is None:  # it was released, and the step has not used the weight
                weight.grad = torch.zeros_like(weight)
            if shard is not weight:
                shard.grad = _shard(weight.grad)
        return [shard.grad for shard in self._shards.values()]  # type: ignore[misc]

    def _adapt_scale(self, finite: Tensor, overflowed: Tensor) -> None:
        self._good_steps.add_(1).mul_(finite)
        grow = self._good_steps >= STEPS_TO_DOUBLE_SCALE
        self._good_steps.mul_(~grow)
        self.loss_scale.mul_(torch.where(overflowed, 0.25, torch.where(grow, 2.0, 1.0))).clamp_(min=1)


def _shard(tensor: Tensor) -> Tensor:
    """This device's part of a tensor, in the same memory."""
    return tensor.to_local().detach() if isinstance(tensor, DTensor) else tensor


def _sharded_like(weight: Tensor, shard: Tensor) -> Tensor:
    """The inverse of `_shard`, for a tensor with as many rows as the weight."""
    if not isinstance(weight, DTensor):
        return shard
    full = torch.empty(len(weight), *shard.shape[1:], device="meta")
    return DTensor.from_local(shard, weight.device_mesh, weight.placements, shape=full.shape, stride=full.stride())
