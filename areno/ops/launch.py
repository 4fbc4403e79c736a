"""A shorter way to launch a kernel again.

On every launch Triton binds the arguments by name and works out which binary they need. In a step without CUDA graphs
that adds up. Layer after layer repeats the same call, so the answer is kept, under a key that holds all that Triton
looks at: each tensor's dtype and alignment, and every other argument's very value.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from areno import compat
from areno.ops import rehearsal

MOST_KEYS = 1024
"""Each new token count makes a key."""
OPTIONS = {"enable_fp_fusion": True}
"""Of every kernel. Triton 3.9 warns where this one is left open, since later ones stop fusing multiplies and adds."""


class Relaunched:
    """Decorates a `triton.jit` kernel, and is launched like one. Tensors are given by position."""

    def __init__(self, kernel: Any) -> None:
        self.kernel = kernel
        parameters = compat.kernel_parameters(kernel)
        self._names, kinds = list(parameters), enumerate(parameters.values(), 1)
        self._pointers = max(count for count, kind in kinds if kind in (tl.tensor, tl.tuple))
        """The arguments after so many are numbers and constants."""
        self._known: dict[tuple[Any, ...], tuple[Any, list[Any]]] = {}

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., Any]:
        if torch.compiler.is_compiling():
            return self.kernel[grid]
        if (binaries := rehearsal.requested.get()) is not None:
            return lambda *arguments, **options: binaries.append(
                compat.compile_kernel(self.kernel, grid, *arguments, **OPTIONS, **options)
            )
        if torch.version.hip:  # for AMD, Triton also looks at a tensor's size
            return partial(self.kernel[grid], **OPTIONS)
        return partial(self._launch, grid)

    def _launch(self, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
        rest = arguments[self._pointers :]
        key = [grid, rest, *options.items()]
        addresses = _addresses(arguments[: self._pointers], key)
        if known := self._known.get(tuple(key)):
            launch, named = known
            launch(*addresses, *rest, *named)
        elif (compiled := self.kernel[grid](*arguments, **OPTIONS, **options)) is not None:  # not in the interpreter
            if len(self._known) >= MOST_KEYS:
                self._known.clear()
            named = [options[name] for name in self._names[len(arguments) :]]
            self._known[tuple(key)] = compat.launcher(compiled, grid), named


def _addresses(values: tuple[Any, ...], key: list[Any]) -> tuple[Any, ...]:
    """The values, with each tensor replaced by its address. Adds their description to `key`."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            address = value.data_ptr()
            key.append((value.dtype, value.get_device(), address % 16))
            value = address
        elif isinstance(value, tuple):
            key.append((len(value),))
            value = _addresses(value, key)
        elif isinstance(value, TensorDescriptor):
            key.append((value.base.dtype, value.base.get_device(), *value.block_shape))
        else:
            key.append(value)
        found.append(value)
    return tuple(found)
