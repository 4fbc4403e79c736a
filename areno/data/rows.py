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
    """One example: a sequence for sft, the chosen and the rejected one for dpo, the prompt for grpo."""

    sequences: tuple[TokenSequence, ...]
    file: str = ""
    line: int = 0
    index: int = 0
    """Its place in its data set."""
    fields: dict[str, Any] = field(default_factory=dict)
    """For grpo, what rewards may look at: the record's columns, with its response as `answer` if it has no such column."""

    @property
    def token_count(self) -> int:
        return sum(map(len, self.sequences))

    @property
    def target_count(self) -> int:
        return sum(sequence.target_count for sequence in self.sequences)

    @property
    def where(self) -> str:
        return f"{self.file}:{self.line}"
