"""What the sampler is asked, and what it answers."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from areno.data.images.image import Image


@dataclass(frozen=True, eq=False)
class Request:
    """For one completion."""

    prompt: list[int]
    limit: int
    seed: int
    images: Sequence[Image] = ()

    def draws(self, count: int) -> Tensor:
        """The numbers in (0, 1] that decide its first `count` tokens."""
        return 1 - torch.rand(count, generator=torch.Generator().manual_seed(self.seed))


class Sampling(NamedTuple):
    """What the requests of one call have in common."""

    stop_ids: Collection[int]
    temperature: float
    top_p: float
    show: Callable[[int], None] | None
    """Gets each token as it comes, if there is one request."""


@dataclass(frozen=True)
class Completion:
    """The tokens written after a prompt. They end with a stop token unless the length limit `truncated` them."""

    ids: list[int]
    truncated: bool
    logprobs: list[float] = field(compare=False)
    """Of each id, under softmax(logits / temperature) and before `top_p` cuts it. A greedy one's temperature is 1."""

    def text(self, tokenizer: Any) -> str:
        """What the model wrote, without the stop token."""
        return tokenizer.decode(self.ids if self.truncated else self.ids[:-1], clean_up_tokenization_spaces=False)
