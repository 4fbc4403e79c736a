"""The one sampler. It takes areno's own decoder where that is proven right, and transformers' `generate` elsewhere."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from areno.data.images.image import Image
from areno.engine.probe import evaluation_mode
from areno.inference.batching import Batcher
from areno.inference.completion import Completion, Request, Sampling
from areno.inference.decoder import Decoder
from areno.inference.probe import can_decode
from areno.inference.stock import complete_in_batches

GPU_ROWS, CPU_ROWS = 256, 64


class Sampler:
    """Runs up to `batch_size` rows at a time, and halves that until they fit the GPU's memory.

    With `in_step`, every process of a sharded model makes the same calls, and runs passes until all have finished.
    """

    def __init__(
        self, model: Any, *, batch_size: int | None = None, cuda_graphs: bool = True, in_step: bool = False
    ) -> None:
        self.model, self.cuda_graphs, self.in_step = model, cuda_graphs, in_step
        self.batch_size = batch_size or (GPU_ROWS if model.device.type == "cuda" else CPU_ROWS)
        self._batcher = Batcher(Decoder(model, cuda_graphs=cuda_graphs))
        self.cache = self._batcher.decoder.cache

    @contextmanager
    def sampling(self, **options: Any) -> Iterator[Callable[..., list[Completion]]]:
        """Gives `complete` with these options. The weights must not change inside.

        The cache lasts from one call to the next, as for the turns of an episode. Its memory is freed on leaving.
        """
        self._batcher.decoder.follow_weights()
        try:
            with evaluation_mode(self.model):
                yield partial(self.complete, **options)
        finally:
            self._batcher.forget()

    @torch.no_grad()
    def complete(
        self,
        prompts: Sequence[Sequence[int]],
        *,
        stop_ids: Collection[int],
        max_new_tokens: int | Sequence[int],
        temperature: float = 0.0,
        top_p: float = 1.0,
        seeds: Sequence[int] | None = None,
        images: Sequence[Sequence[Image]] = (),
        show: Callable[[int], None] | None = None,
    ) -> list[Completion]:
        """Completes each prompt: greedily at temperature 0, else by sampling from softmax(logits / temperature).

        A sample is one of the likeliest tokens that together have the probability `top_p`. The model's own generation
        settings (top-k, penalties) are set aside. Each sample is decided by its entry of `seeds` (default: its index),
        whatever it is batched with, and torch's global generator is not touched.
        `max_new_tokens` may be given for each prompt, and `images` has those of each, if any has one.
        """
        count, sampling = len(prompts), Sampling(stop_ids, temperature, top_p, show)
        limits = [max_new_tokens] * count if isinstance(max_new_tokens, int) else max_new_tokens
        columns = zip(prompts, limits, range(count) if seeds is None else seeds, images or [()] * count, strict=True)
        requests = [Request(list(map(int, prompt)), *rest) for prompt, *rest in columns]  # type: ignore[arg-type]
        written: dict[Request, Completion] = {}
        while waiting := sorted((own for own in requests if own not in written), key=lambda own: -len(own.prompt)):
            try:
                written.update(self._finishing(waiting, sampling))
            except torch.OutOfMemoryError:
                if (rows := min(self.batch_size, len(waiting))) == 1:
                    raise
                self.batch_size = rows // 2
                self._batcher.forget()
        return [written[request] for request in requests]

    def _finishing(self, requests: list[Request], sampling: Sampling) -> Iterator[tuple[Request, Completion]]:
        longest = max(len(request.prompt) + request.limit for request in requests)
        if not self.in_step and not any(request.images for request in requests) and can_decode(self.model, longest):
            return self._batcher.complete(requests, sampling, self.batch_size)
        return complete_in_batches(
            self.model, requests, sampling, self.batch_size, cuda_graphs=self.cuda_graphs, in_step=self.in_step
        )


def generate(
    model: Any, prompts: Sequence[Sequence[int]], *, batch_size: int | None = None, cuda_graphs: bool = True,
    in_step: bool = False, **options: Any,
) -> list[Completion]:  # fmt: skip
    """One call of `Sampler.complete`, by a sampler of its own."""
    with Sampler(model, batch_size=batch_size, cuda_graphs=cuda_graphs, in_step=in_step).sampling() as complete:
        return complete(prompts, **options)
