"""What `ssd` and its stages ask of their arguments, on either path."""

import math
from typing import NamedTuple

from torch import Tensor

from areno.ops.checks import check

MAX_STATE_SIZE = 256  # the scan holds all n rows of a block of the state in registers


class Steps(NamedTuple):
    """How dt + dt_bias becomes the step size Δ: an optional softplus, then a clamp."""

    softplus: bool
    low: float = -math.inf
    high: float = math.inf


def check_projection(name: str, projection: Tensor, x: Tensor) -> None:
    """Raise unless B or C fits x."""
    check(name, projection, (*x.shape[:2], "groups", "state size"), dtypes=(x.dtype,), device=x.device)
    heads, (groups, size) = x.shape[2], projection.shape[2:]
    if groups == 0 or heads % groups:
        raise ValueError(f"{name}: expected a number of groups that divides the {heads} heads of x, got {groups}")
    if size > MAX_STATE_SIZE:
        raise ValueError(f"{name}: expected a state size of at most {MAX_STATE_SIZE}, got {size}")
