"""A data set: chosen rows of some stores, with random access."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from areno.data.rows import Row
from areno.data.store import Store


class Dataset:
    """`picks` numbers the rows through all stores, in order. A row may be picked more than once."""

    def __init__(self, stores: list[Store], picks: NDArray[np.int64] | None = None) -> None:
        self.stores = stores
        self._starts = np.cumsum([0, *map(len, stores)])
        self.picks = np.arange(self._starts[-1]) if picks is None else picks

    def __len__(self) -> int:
        return len(self.picks)

    def __getitem__(self, index: int) -> Row:
        pick = self.picks[index]
        store = int(np.searchsorted(self._starts, pick, side="right")) - 1
        return self.stores[store].row(pick - self._starts[store], int(index) % len(self))

    def __iter__(self) -> Iterator[Row]:
        return map(self.__getitem__, range(len(self)))

    def column(self, name: str) -> NDArray[np.int64]:
        """A field of `store.ROW`, for every row."""
        return np.concatenate([store.rows[name] for store in self.stores])[self.picks]

    @cached_property
    def token_counts(self) -> NDArray[np.int64]:
        """[rows]: the tokens in all of a row's sequences."""
        return self.column("tokens").astype(np.int64)

    @cached_property
    def target_counts(self) -> NDArray[np.int64]:
        """[rows]: the trained tokens among them."""
        return self.column("targets").astype(np.int64)

    @cached_property
    def longest(self) -> int:
        """The length of the longest sequence."""
        return int(self.column("longest").max(initial=0))

    @property
    def has_images(self) -> bool:
        return bool(self.column("images").any())

    @property
    def added_targets(self) -> list[int]:
        """The tokenizer's added tokens, such as the end of a turn, that the sources train."""
        return sorted({token for store in self.stores for token in store.index["added_targets"]})
