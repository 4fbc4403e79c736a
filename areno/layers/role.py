"""What every fused layer is: a forward that stands in for a module's own."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from types import MethodType
from typing import Any, ClassVar

from torch import nn

from areno import compat


@dataclass(frozen=True)
class Role:
    """A role's fields are its options. It keeps nothing of a module, and reads weights afresh on every call."""

    name: ClassVar[str]
    may_idle: ClassVar[bool] = False
    """Whether its adapters may rightly go without a gradient, as those of an unused expert do."""

    def objection(self, module: Any) -> str | None:
        """Why this module cannot be fused, if it cannot."""
        return None

    def caveat(self, module: Any) -> str | None:
        """What the report should say of a module that is fused, but has a shape that no kernel takes."""
        return None

    def capturable(self, module: Any) -> bool:
        """Whether its forward, with this module's device and dtype, never waits for the host."""
        return True

    def longest_continued(self, module: Any) -> float:
        """The most tokens that a row may reach in areno's sampler, which hands mixers the keyword `continuation`."""
        return math.inf

    def prepare(self, module: Any) -> None:
        """Rearranges the module's memory, if that helps. Names and values stay."""

    def longest_shared(self, module: Any) -> float:
        """The longest sequence that may share a prefix, so that the keyword `documents` describes trees."""
        return math.inf

    def reach(self, module: Any) -> int | None:
        """If it takes trees as `Tiles`: how many tokens before a branch it needs there."""
        return None

    def forward(self, module: Any, *args: Any, **kwargs: Any) -> Any:
        """Takes and gives what the module's own forward does. Calls `stock(module)` for what it cannot honour."""
        raise NotImplementedError


def too_wide(head: int, largest: int) -> str | None:
    """The caveat for a head that no kernel takes."""
    return f"heads of {head} take the PyTorch path; the kernels stop at {largest}" if head > largest else None


def stock(module: nn.Module) -> Callable[..., Any]:
    """The module's own forward."""
    return MethodType(type(module).forward, module)


def role_of(module: nn.Module) -> Role | None:
    """The role that is this module's forward now."""
    forward = getattr(module.forward, "__func__", None)
    return getattr(forward, "role", None)


def can_bypass(module: nn.Module) -> bool:
    """Whether a parent may read this module's weights instead of calling it: it has no hook and no foreign forward."""
    return not compat.has_hooks(module) and not has_foreign_forward(module)


def has_foreign_forward(module: nn.Module) -> bool:
    """Whether something other than areno, such as accelerate's offloading, has replaced the forward."""
    return getattr(module.forward, "__func__", None) is not type(module).forward and role_of(module) is None


def has_cache(kwargs: dict[str, Any]) -> bool:
    return any(kwargs.get(name) is not None for name in compat.CACHE_ARGUMENTS)
