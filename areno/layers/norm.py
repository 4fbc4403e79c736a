"""RMS norm."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from areno.layers.role import Role, can_bypass, role_of
from areno.ops.norm import closing_norm, rms_norm, rms_norm_of_stream


@dataclass(frozen=True)
class RMSNorm(Role):
    name = "RMS norm"

    offset: float = 0.0
    """Added to the weight: 1 in Gemma."""

    def forward(self, module: Any, hidden_states: Tensor) -> Tensor:
        return rms_norm(hidden_states, weight_of(module, hidden_states), epsilon(module), offset=self.offset)


def weight_of(norm: Any, x: Tensor) -> Tensor:
    """Ones for a norm that has none."""
    return norm.weight if hasattr(norm, "weight") else x.new_ones(x.shape[-1])


def epsilon(norm: Any) -> float:
    return norm.variance_epsilon if hasattr(norm, "variance_epsilon") else norm.eps


def fusable_norm(norm: nn.Module) -> RMSNorm | None:
    """The norm's role, if a parent may apply it inside a kernel of its own."""
    role = role_of(norm)
    return role if isinstance(role, RMSNorm) and can_bypass(norm) else None


def add_and_norm(norm: Any, x: Tensor, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """(norm(stream), stream), where the stream is x + residual."""
    if role := fusable_norm(norm):
        return rms_norm_of_stream(x, residual, norm.weight, epsilon(norm), role.offset)
    stream = x if residual is None else residual + x
    return norm(stream), stream


def norm_and_add(norm: Any, x: Tensor, stream: Tensor, scalar: Tensor | None = None) -> Tensor:
    """(stream + norm(x)) · scalar"""
    if role := fusable_norm(norm):
        return closing_norm(x, stream, norm.weight, scalar, epsilon(norm), role.offset)
    stream = stream + norm(x)
    return stream if scalar is None else stream * scalar.to(stream.dtype)
