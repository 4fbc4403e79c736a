"""What the loop asks of a training method, and what a method may ask of the model."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor, nn

from areno.data import Prepared, Row
from areno.data.batch import Batch
from areno.engine import Needs, Scores
from areno.errors import InputError
from areno.inference.questions import answer_samples
from areno.recipe import Recipe, method_of

T = TypeVar("T")
R = TypeVar("R")

Once = Callable[[str, Callable[[], Tensor]], Tensor]
"""`once(name, compute)` gives `compute()`, and keeps it in the run folder so that a resumed run does not repeat it."""


class Policy(Protocol):
    """The model in training. Every process makes the same calls with the same arguments, and gets the same results."""

    model: nn.Module
    tokenizer: Any

    def logprobs(self, rows: Sequence[Row]) -> list[list[Tensor]]:
        """For each side of each row, the float32 log-probabilities of its trained tokens, on the CPU.

        They are computed without dropout or gradients.
        """

    def generating(self) -> AbstractContextManager[Any]:
        """The model, ready for `generate`: whole, in evaluation mode, without gradients."""

    def spread(self, work: Callable[[Sequence[T]], list[R]], items: Sequence[T]) -> list[R]:
        """`work(items)`, which gives one result per item, with each process doing its share."""


class Objective(ABC):
    """A training method's loss. To train with your own, subclass this and name it as `method: FILE.py:CLASS`.

    A step adds up `loss` over the micro-batches of its rows, on all devices, and divides once by their `count`.

    Example:
        class Focal(areno.Objective):
            def loss(self, rows, batch, scores):
                return {"loss": -((1 - scores.logprobs.exp()) ** 2 * scores.logprobs).sum()}
    """

    takes = "examples"
    """The data of a method in a file: "examples" as for sft, or "pairs" as for dpo. A bundled one's record says it."""

    needs = Needs()
    """What `loss` gets in its `scores`."""

    updates = 1
    """Optimiser updates that a step makes on its rows."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe

    def check(self, data: Prepared) -> None:  # noqa: B027
        """Raise `InputError` for data that cannot be learnt from. This precedes loading, also in `areno check`."""

    def review(self, data: Prepared) -> Iterable[str]:
        """Lines for `areno check` to print. Training does not call this, so it may try out the user's functions."""
        return ()

    def prepare(self, model: nn.Module) -> None:  # noqa: B027
        """Adjust the model once it is loaded, before it is fused or captured."""

    def load_frozen(self, dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
        """Other models that are to read the same batches, by their roles. They are then fused like the trained one."""
        return {}

    def start(self, policy: Policy, data: Prepared, once: Once, visited: Sequence[int]) -> None:  # noqa: B027
        """Look at the data with the starting weights. A resumed run also calls this, before it restores its own.

        `visited` has the sorted indices of the training rows that the run will use.
        """

    def collect(self, policy: Policy, rows: Sequence[Row], step: int) -> tuple[Sequence[Row], dict[str, Any]]:
        """The rows to train on, which may be none, and what to log about them. `step` is 0 in an evaluation.

        Every process gets all of the rows.
        """
        return rows, {}

    def samples(self, model: Any, tokenizer: Any, data: Prepared, *, in_step: bool) -> list[dict[str, Any]]:
        """For the report: a few rows, each as its `prompt`, the data's `reference` and the model's `answer`."""
        return answer_samples(model, tokenizer, self.recipe, data, in_step=in_step)

    def count(self, rows: Sequence[Row]) -> int:
        """What the loss of these rows is a mean over: their trained tokens, unless a method counts pairs."""
        return sum(row.target_count for row in rows)

    @abstractmethod
    def loss(self, rows: Sequence[Any], batch: Batch, scores: Scores) -> dict[str, Tensor]:
        """Sums over one micro-batch, as scalars: "loss", and any other metric to be divided by the count.

        `rows` are some of those that `collect` gave, and `batch` is they as tensors. `scores.logprobs` [N] belongs to
        `batch.targets`, and is 0 where those are padding.
        """


def objective_for(recipe: Recipe) -> Objective:
    method = method_of(recipe)
    kind = method.objective()
    if inspect.isabstract(kind):
        raise InputError(f"method: {method.name} needs a method `loss(self, rows, batch, scores)`.")
    return kind(recipe)


def loss_sums(objective: Objective, rows: Sequence[Row], batch: Batch, scores: Scores) -> dict[str, Tensor]:
    """`objective.loss`, held to its contract, since a user may have written it."""
    sums, name = objective.loss(rows, batch, scores), f"{type(objective).__name__}.loss"
    if not isinstance(sums, dict) or "loss" not in sums:
        raise InputError(f'{name} must return a dict such as {{"loss": total}}, not {sums!r:.60}.')
    for key, value in sums.items():
        if not isinstance(value, Tensor) or value.ndim:
            found = f"a tensor of shape {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
            raise InputError(f"{name} returned {found} as {key!r}. Return a tensor's `.sum()` over the micro-batch.")
    if scores.logprobs.requires_grad and not sums["loss"].requires_grad:
        raise InputError(f"{name} returned a loss that does not depend on `scores`, so nothing could be learnt.")
    return sums
