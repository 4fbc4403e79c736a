"""An encoded row: the unit that a step's batch is counted in."""

from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from areno.data.images.image import Image

IGNORED = -100
"""The label of a token that is not trained, as transformers spells it."""


@dataclass(frozen=True, eq=False)
class TokenSequence:
    """Token ids [T], and for each whether the model learns to predict it [T]. Nothing predicts the first."""

    ids: NDArray[np.int32]
    trained: NDArray[np.bool_]
    side: int = 0
    """1 in the rejected conversation of a pair, and in one that is labelled bad."""
    images: tuple[Image, ...] = ()

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, part: slice) -> "TokenSequence":
        """It ends before an image that it would otherwise cut in two."""
        start, end, _ = part.indices(len(self))
        end = next((image.start for image in self.images if image.start < end < image.end), end)
        images = tuple(image.moved(-start) for image in self.images if start <= image.start < end)
        return TokenSequence(self.ids[start:end], self.trained[start:end], self.side, images)

    def __add__(self, other: "TokenSequence") -> "TokenSequence":
        ids, trained = np.concatenate([self.ids, other.ids]), np.concatenate([self.trained, other.trained])
        images = self.images + tuple(image.moved(len(self)) for image in other.images)
        return TokenSequence(ids, trained, self.side, images)

    @property
    def target_count(self) -> int:
        return int(np.count_nonzero(self.trained[1:]))

    @property
    def labels(self) -> NDArray[np.int32]:
        """[T], not shifted: the id where trained, and `IGNORED` elsewhere."""
        return np.where(self.trained, self.ids, IGNORED).astype(np.int32)


@dataclass(frozen=True, eq=False)
class Row:
    """One example: a conversation, a chosen and a rejected one, or a prompt, as the method's `RowForm` says.

    Those are its sides. A side has several sequences where the chat template renders an earlier turn otherwise than
    the model wrote it. They stand in the order of their turns, and each trained answer is in one of them.
    """

    sequences: tuple[TokenSequence, ...]
    file: str = ""
    line: int = 0
    index: int = 0
    """Its place in its data set."""
    fields: dict[str, Any] = field(default_factory=dict)
    """The row's columns, if the method keeps them: see `Sample.fields`."""
    chat: dict[str, Any] = field(default_factory=dict)
    """If the model is to answer the row: the messages of its `prompt`, its own `answer`, `tools` and `variables`."""

    @property
    def sides(self) -> list[list[TokenSequence]]:
        return [list(sequences) for _, sequences in groupby(self.sequences, key=lambda sequence: sequence.side)]

    @property
    def side_target_counts(self) -> list[int]:
        return [sum(sequence.target_count for sequence in side) for side in self.sides]

    @property
    def is_rejected(self) -> bool:
        """Whether the row has only a bad answer."""
        return self.sequences[0].side == 1

    def apart(self) -> list["Row"]:
        """A row for each sequence, for a loss that does not need them in one micro-batch."""
        return [replace(self, sequences=(own,)) for own in self.sequences] if len(self.sequences) > 1 else [self]

    @property
    def token_count(self) -> int:
        return sum(map(len, self.sequences))

    @property
    def target_count(self) -> int:
        return sum(sequence.target_count for sequence in self.sequences)

    @property
    def images(self) -> list[Image]:
        return [image for sequence in self.sequences for image in sequence.images]

    @property
    def where(self) -> str:
        return f"{self.file}:{self.line}"


def prompt_and_answer(sequence: TokenSequence) -> tuple[list[int], list[int]]:
    """The ids before the last trained span, and those in it."""
    edges = np.flatnonzero(np.diff(sequence.trained, prepend=False, append=False))
    start, end = edges[-2:] if len(edges) else (len(sequence), len(sequence))
    return sequence.ids[:start].tolist(), sequence.ids[start:end].tolist()
