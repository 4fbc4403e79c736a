"""Feed-forward blocks."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from areno.layers.linear import frozen_projection, join, project, project_gated
from areno.layers.role import Role, can_bypass, stock
from areno.ops.activation import Gate, activate
from areno.ops.backend import compute_dtype
from areno.ops.lora import lora_mlp

TILE_TOKENS = 8192
"""Longer inputs go through in tiles, which bounds the backward's wide temporaries."""

ACTIVATIONS = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "Sigmoid": "sigmoid",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
    "FastGELUActivation": "gelu_tanh",
    "AccurateGELUActivation": "gelu_tanh",
    "QuickGELUActivation": "quick_gelu",
    "ReLUSquaredActivation": "relu2",
}
"""transformers' activation classes, and the ops' names for them."""
_SILU = nn.SiLU()


def activation_name(activation: nn.Module) -> str | None:
    return ACTIVATIONS.get(type(activation).__name__)


@dataclass(frozen=True)
class MLP(Role):
    """down(activation(up(x))). The fields name the module's attributes."""

    name = "MLP"

    up: tuple[str, ...] = ("up_proj",)
    down: str = "down_proj"
    activation: str | None = "act_fn"
    """None where the module has no such attribute, and always applies SiLU."""

    def objection(self, module: Any) -> str | None:
        activation = self._activation(module)
        return None if activation_name(activation) else f"there is no kernel for {type(activation).__name__}"

    def prepare(self, module: Any) -> None:
        join(*[getattr(module, name) for name in self.up])

    def forward(self, module: Any, hidden_states: Tensor) -> Tensor:
        activation = self._activation(module)
        kernel = activation_name(activation)
        if kernel is None or not can_bypass(activation):
            return stock(module)(hidden_states)
        up, down = [getattr(module, name) for name in self.up], getattr(module, self.down)
        if hidden_states.shape[:-1].numel() <= TILE_TOKENS:
            return self._apply(module, hidden_states, up, down, kernel)
        rows = hidden_states.flatten(0, -2)
        tiles = [self._apply(module, tile, up, down, kernel) for tile in rows.split(TILE_TOKENS)]
        return torch.cat(tiles).unflatten(0, hidden_states.shape[:-1])

    def _activation(self, module: Any) -> nn.Module:
        return _SILU if self.activation is None else getattr(module, self.activation)

    def _apply(self, module: Any, x: Tensor, up: list[nn.Module], down: nn.Module, activation: str) -> Tensor:
        return project(activate(project(x, *up), activation), down)


@dataclass(frozen=True)
class GatedMLP(MLP):
    """down(activation(gate(x)) · up(x)). `up` names gate and up, or the one projection that gives both."""

    name = "gated MLP"

    up: tuple[str, ...] = ("gate_proj", "up_proj")
    limit: str | None = None
    """Where the module keeps the value at which gate and up are clamped."""

    def _apply(self, module: Any, x: Tensor, up: list[nn.Module], down: nn.Module, activation: str) -> Tensor:
        gate = Gate(activation, getattr(module, self.limit) if self.limit else None)
        first, second = frozen_projection(*up), frozen_projection(down)
        if first is None or second is None:
            return project_gated(project(x, *up), gate, down)
        return lora_mlp(x.to(compute_dtype(x)), first, second, gate)
