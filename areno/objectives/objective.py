"""What the loop asks of a training method, and what a method may ask of the model."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from torch import Tensor, nn

if TYPE_CHECKING:
    from areno.data import Prepared, Row
    from areno.data.batch import Batch
    from areno.recipe import Recipe

T = TypeVar("T")
R = TypeVar("R")

Once = Callable[[str, Callable[[], Tensor]], Tensor]
"""`once(name, compute)` gives `compute()`, and keeps it in the run folder so that a resumed run does not repeat it."""


class Policy(Protocol):
    """The model in training. Every process makes the same calls with the same arguments, and gets the same results."""

    model: nn.Module
    tokenizer: Any

    def logprobs(self, rows: Sequence[Row]) -> list[list[Tensor]]:
        """For each sequence of each row, the float32 log-probabilities of its trained tokens, on the CPU.

        They are computed without dropout or gradients.
        """

    def generating(self) -> AbstractContextManager[Any]:
        """The model, ready for `generate`: whole, in evaluation mode, without gradients."""

    def spread(self, work: Callable[[Sequence[T]], list[R]], items: Sequence[T]) -> list[R]:
        """`work(items)`, which gives one result per item, with each process doing its share."""


class Objective(ABC):
    """A step is: `sample` the rows, `count` them, add up `loss` over their micro-batches, divide by the count."""

    summed = False
    """Whether `loss` needs only the sum of the log-probabilities, which is cheaper."""

    temperature = 1.0
    """Divides the logits."""

    updates = 1
    """Optimiser updates that a step makes on its rows."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe

    def prepare(self, model: nn.Module) -> None:  # noqa: B027
        """Adjust the model once it is loaded, before it is fused or captured."""

    def start(self, policy: Policy, data: Prepared, once: Once, visited: Sequence[int]) -> None:  # noqa: B027
        """Look at the data with the starting weights. A resumed run also calls this, before it restores its own.

        `visited` has the sorted indices of the training rows that the run will use.
        """

    def sample(self, policy: Policy, rows: Sequence[Row], step: int) -> tuple[Sequence[Row], dict[str, Any]]:
        """The rows to train on, which may be none, and what to log about them. `step` is 0 in an evaluation.

        Every process gets all of the rows.
        """
        return rows, {}

    def count(self, rows: Sequence[Row]) -> int:
        """What the loss of these rows is a mean over: their trained tokens, unless a method counts pairs."""
        return sum(row.target_count for row in rows)

    @abstractmethod
    def loss(self, rows: Sequence[Row], batch: Batch, logprobs: Tensor) -> dict[str, Tensor]:
        """Sums over one micro-batch, as scalars: "loss", and any other metric to be divided by the count.

        `batch` is `rows` collated. `logprobs` [N] belongs to `batch.targets`, and is 0 where those are padding.
        """
