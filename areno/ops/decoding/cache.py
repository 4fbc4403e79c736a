"""What the mixers remember of the rows that are being completed: keys and values by token, and states by slot."""

from collections.abc import Hashable, Sequence
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor


class Place(NamedTuple):
    """Where a row is in the cache, and what a pass adds to it. The kernels read these fields in this order."""

    slot: int = 0
    """Which recurrent state is its own."""
    prompt_start: int = 0
    prompt_length: int = 0
    """The prompt's tokens lie from `prompt_start` on, where the other rows of its group read them too."""
    own_start: int = 0
    """The tokens after the prompt lie from here on."""
    past: int = 0
    """How many tokens the cache has of it."""
    new: int = 0
    """How many of this pass's tokens are real. The rest are padding, and a row with none is idle."""


SLOT, PAST, NEW = map(Place._fields.index, ("slot", "past", "new"))


class Buffer:
    """Memory that can be freed and allocated again without making a CUDA graph stale.

    The kernels do not take the tensor. They read where it is from `address`, which itself never moves.
    """

    def __init__(self, shape: Sequence[int], like: Tensor) -> None:
        self.address, self.tensor = like.new_zeros(1, dtype=torch.int64), like.new_empty(0, *shape[1:])
        self.allocate(shape[0])

    def allocate(self, count: int) -> None:
        self.tensor = self.tensor.new_empty(count, *self.tensor.shape[1:])
        self.address.fill_(self.tensor.data_ptr())

    def free(self) -> None:
        self.tensor = self.tensor.new_empty(0, *self.tensor.shape[1:])


class Cache:
    """A mixer's buffers are made in the first pass, which shows their shapes. None is ever cleared."""

    def __init__(self) -> None:
        self.by_token: dict[Hashable, Buffer] = {}
        self.by_slot: dict[Hashable, Buffer] = {}
        self.tokens = self.slots = 0

    def resize(self, tokens: int, slots: int) -> None:
        """Forgets everything. All the old memory is freed before any new is taken."""
        self.tokens, self.slots = tokens, slots
        for buffer in (*self.by_token.values(), *self.by_slot.values()):
            buffer.free()
        for buffers, size in ((self.by_token, tokens), (self.by_slot, slots)):
            for buffer in buffers.values() if size else ():
                buffer.allocate(size)

    def copy_states(self, sources: Tensor, targets: Tensor) -> None:
        for buffer in self.by_slot.values():
            buffer.tensor[targets] = buffer.tensor[sources]


class Continuation:
    """One forward pass over [rows, length] tokens that follow those in the cache. Mixers get it as a keyword.

    It hands out buffers in the order in which they are asked for, which is the same in every pass.
    """

    def __init__(self, cache: Cache, places: Tensor, *, is_opening: bool = False) -> None:
        self.cache, self._numbers = cache, count()
        self.places = places
        """int32 [rows, fields]: each row's `Place`."""
        self.is_opening = is_opening
        """Whether no row has a past."""

    def by_token(self, like: Tensor, name: Hashable = None) -> Buffer:
        """For a tensor like [rows, length, ...]. Layers that give the same `name` share the buffer."""
        return _buffer(self.cache.by_token, name or next(self._numbers), (self.cache.tokens, *like.shape[2:]), like)

    def by_slot(self, shape: Sequence[int], like: Tensor) -> Buffer:
        """For a state of this shape, with the dtype of `like`."""
        return _buffer(self.cache.by_slot, next(self._numbers), (self.cache.slots, *shape), like)

    def positions(self, length: int) -> Tensor:
        """int64 [rows, length]. Padding repeats the position of the row's last token."""
        last = (self.places[:, NEW, None] - 1).clamp(min=0)
        return self.places[:, PAST, None] + torch.arange(length, device=last.device).minimum(last)

    def is_real(self, length: int) -> Tensor:
        """bool [rows, length]"""
        return torch.arange(length, device=self.places.device) < self.places[:, NEW, None]


def _buffer(buffers: dict[Hashable, Buffer], name: Hashable, shape: tuple[int, ...], like: Tensor) -> Buffer:
    if name not in buffers:
        buffers[name] = Buffer(shape, like)
    buffer = buffers[name]
    if (buffer.tensor.shape, buffer.tensor.dtype) != (shape, like.dtype):
        raise ValueError(f"the cache holds {buffer.tensor.dtype} {list(buffer.tensor.shape)}, not {like.dtype} {shape}")
    return buffer
