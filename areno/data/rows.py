"""An encoded row: the unit that a step's batch is counted in."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

IGNORED = -100
"""The label of a token that is not trained, as transformers spells it."""


@dataclass(frozen=True, eq=False)
class TokenSequence:
    """Token ids [T], and for each whether the model learns to predict it [T]. Nothing predicts the first."""

    ids: NDArray[np.int32]
    trained: NDArray[np.bool_]

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, part: slice) -> "TokenSequence":
        return TokenSequence(self.ids[part], self.trained[part])

    @property
    def target_count(self) -> int:
        return int(np.count_nonzero(self.trained[1:]))

    @property
    def labels(self) -> NDArray[np.int32]:
        """[T], not shifted: the id where trained, and `IGNORED` elsewhere."""
        return np.where(self.trained, self.ids, IGNORED).astype(np.int32)


@dataclass(frozen=True, eq=False)
class Row:
    """One example: a conversation, a chosen and a rejected one, or a prompt, as the method's `RowForm` says."""

    sequences: tuple[TokenSequence, ...]
    file: str = ""
    line: int = 0
    index: int = 0
    """Its place in its data set."""
    fields: dict[str, Any] = field(default_factory=dict)
    """The row's columns, if the method keeps them: see `Sample.fields`."""

    @property
    def token_count(self) -> int:
        return sum(map(len, self.sequences))

    @property
    def target_count(self) -> int:
        return sum(sequence.target_count for sequence in self.sequences)

    @property
    def where(self) -> str:
        return f"{self.file}:{self.line}"


def prompt_and_answer(sequence: TokenSequence) -> tuple[list[int], list[int]]:
    """The ids before the last trained span, and those in it."""
    edges = np.flatnonzero(np.diff(sequence.trained, prepend=False, append=False))
    start, end = edges[-2:] if len(edges) else (len(sequence), len(sequence))
    return sequence.ids[:start].tolist(), sequence.ids[start:end].tolist()
