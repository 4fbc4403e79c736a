"""Activations, alone or as the gate of an MLP."""

from functools import partial

from torch import Tensor

from areno.ops.activation import reference
from areno.ops.activation.reference import FUNCTIONS, Gate
from areno.ops.backend import use_triton
from areno.ops.checks import check
from areno.ops.rebuild import rebuildable


def activate(x: Tensor, activation: str) -> Tensor:
    """The activation of that name in `FUNCTIONS`."""
    _check(x, activation)
    if not use_triton(x):
        return reference.activate(x, activation)
    from areno.ops.activation.kernels import Activation

    return Activation.apply(x, activation) if x.ndim else Activation.apply(x[None], activation)[0]


def activate_and_mul(x: Tensor, form: Gate) -> Tensor:
    """[..., 2 width] of gate and up to [..., width]."""
    _check(x, form.activation)
    if x.ndim == 0 or x.shape[-1] % 2:
        raise ValueError(f"x: expected an even last dimension, gate and up, got shape {list(x.shape)}")
    if not use_triton(x):
        return reference.activate_and_mul(x, form)
    from areno.ops.activation.kernels import Activation, launch

    return rebuildable(Activation.apply(x, form), partial(launch, dy=None, form=form), x)


def silu(x: Tensor) -> Tensor:
    """x σ(x), for each element of x [...]."""
    return activate(x, "silu")


def sigmoid(x: Tensor) -> Tensor:
    """σ(x), for each element of x [...]."""
    return activate(x, "sigmoid")


def softplus(x: Tensor) -> Tensor:
    """log(1 + eˣ), and x itself above 20, for each element of x [...]."""
    return activate(x, "softplus")


def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    """x Φ(x) for each element of x [...], by erf or, with `approximate="tanh"`, by the tanh formula."""
    if approximate not in ("none", "tanh"):
        raise ValueError(f"approximate: expected 'none' or 'tanh', got {approximate!r}")
    return activate(x, "gelu" if approximate == "none" else "gelu_tanh")


def silu_and_mul(x: Tensor) -> Tensor:
    """silu(gate) · up, where the last dimension of x is [gate, up]."""
    return activate_and_mul(x, Gate("silu"))


def gelu_and_mul(x: Tensor) -> Tensor:
    """gelu(gate) · up, where the last dimension of x is [gate, up]."""
    return activate_and_mul(x, Gate("gelu"))


def gelu_tanh_and_mul(x: Tensor) -> Tensor:
    """gelu(gate, "tanh") · up, where the last dimension of x is [gate, up]."""
    return activate_and_mul(x, Gate("gelu_tanh"))


def _check(x: Tensor, activation: str) -> None:
    check("x", x)
    if activation not in FUNCTIONS:
        raise ValueError(f"activation: expected one of {', '.join(FUNCTIONS)}, got {activation!r}")
