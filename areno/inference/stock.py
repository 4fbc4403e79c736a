"""Sampling through transformers' `generate`, for the models and the prompts that areno's own decoder does not take."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList

from areno import compat
from areno.inference.completion import Completion, Request, Sampling
from areno.inference.static_cache import can_replay, replaying, static_cache
from areno.layers.attention.scaled_rope import rope_changes_by
from areno.models.vision.inputs import prompted_with
from areno.ops.decoding import choose


def complete_in_batches(
    model: Any, requests: Sequence[Request], sampling: Sampling, batch_size: int, *, cuda_graphs: bool, in_step: bool
) -> Iterator[tuple[Request, Completion]]:
    """The requests come with the longest prompt first. A batch runs until its last row has ended."""
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    replay = cuda_graphs and not any(request.images for request in requests) and can_replay(base)

    def complete(batch: Sequence[Request]) -> list[Completion]:
        input_ids, attention_mask = _pad_left([request.prompt for request in batch], base.device)
        width, limit = input_ids.shape[1], max(request.limit for request in batch)
        chooser = _Chooser(batch, sampling, base.device)
        config = GenerationConfig(max_new_tokens=limit, eos_token_id=sorted(sampling.stop_ids) or None, pad_token_id=0)
        options: dict[str, Any] = {"attention_mask": attention_mask, "generation_config": config}
        options["logits_processor"] = LogitsProcessorList([chooser])
        if replay:
            # The attention kernels want a mask whose rows are aligned.
            options[compat.cache_argument(base)] = static_cache(base, -(-(width + limit) // 16) * 16)
        shown = [image.moved(end * width - len(own.prompt)) for end, own in enumerate(batch, 1) for image in own.images]
        with prompted_with(base, input_ids, shown) as extras:
            # Left to itself under FSDP, transformers would wait for the other devices, which may have no prompts left.
            output = model.generate(input_ids=input_ids, synced_gpus=in_step, **options, **extras)
        rows = zip(batch, output[:, width:].tolist(), torch.stack(chooser.logprobs, 1).tolist(), strict=True)
        return [_cut_at_stop(ids[: request.limit], logprobs, sampling.stop_ids) for request, ids, logprobs in rows]

    with _decoding(base), replaying(base) if replay else nullcontext():
        while batch := requests[:batch_size]:
            lengths, limit = [len(own.prompt) for own in batch], max(own.limit for own in batch)
            batch = batch[: _room(base.config.get_text_config(), lengths, limit)]
            yield from zip(batch, complete(batch), strict=True)
            requests = requests[len(batch) :]


class _Chooser:
    """A logits processor that picks each token, notes its log-probability, and leaves greedy search that one choice.

    `generate` may run a step ahead of its check for the end.
    """

    def __init__(self, batch: Sequence[Request], sampling: Sampling, device: torch.device) -> None:
        self.limit, self.sampling, self.show = max(request.limit for request in batch), sampling, sampling.show
        self.draws = iter(torch.stack([request.draws(self.limit + 1) for request in batch], 1).to(device))
        self.logprobs: list[Tensor] = []

    def __call__(self, input_ids: Tensor, logits: Tensor) -> Tensor:
        tokens, logprobs = choose(logits, next(self.draws), self.sampling.temperature, self.sampling.top_p)
        self.logprobs.append(logprobs)
        if self.show:
            self.show(int(tokens))
            if int(tokens) in self.sampling.stop_ids or len(self.logprobs) == self.limit:
                self.show = None
        return torch.full_like(logits, -torch.inf).scatter_(-1, tokens[:, None], 0.0)


def _room(config: Any, lengths: list[int], new_tokens: int) -> int:
    """How many of these prompts, the longest first, transformers can complete together without changing any."""
    if getattr(config, "mamba_rms_norm", False):
        return 1  # in 5.17, Falcon-H1's gated norm mixes up the rows of a one-token step
    if any("compressed" in kind for kind in getattr(config, "layer_types", None) or ()):
        return lengths.count(lengths[0])  # padding would move the borders of DeepSeek-V4's compressed blocks
    if rope_changes_by(config, lengths[0] + new_tokens):
        return lengths.count(lengths[0])  # the longest row would choose the frequencies for all
    return len(lengths)


def _pad_left(prompts: Sequence[Sequence[int]], device: torch.device) -> tuple[Tensor, Tensor]:
    width = max(map(len, prompts))
    input_ids = [[0] * (width - len(prompt)) + list(prompt) for prompt in prompts]
    attention_mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
    return torch.tensor(input_ids, device=device), torch.tensor(attention_mask, device=device)


def _cut_at_stop(ids: list[int], logprobs: list[float], stop_ids: Collection[int]) -> Completion:
    for position, token in enumerate(ids):
        if token in stop_ids:
            return Completion(ids[: position + 1], truncated=False, logprobs=logprobs[: position + 1])
    return Completion(ids, truncated=True, logprobs=logprobs[: len(ids)])


@contextmanager
def _decoding(model: Any) -> Iterator[None]:
    """Without the checkpoint's generation settings, which `generate` would merge into ours."""
    settings, config = model.generation_config, model.config.get_text_config()
    model.generation_config = GenerationConfig()
    # With a cache, transformers fails to compute the router's auxiliary loss.
    if balancing := getattr(config, "output_router_logits", False):
        config.output_router_logits = False
    try:
        yield
    finally:
        if balancing:
            config.output_router_logits = True
        model.generation_config = settings
