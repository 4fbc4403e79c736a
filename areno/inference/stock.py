"""Batched generation from token ids, through transformers' `generate`."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList

from areno.data.images.image import Image
from areno.engine.probe import evaluation_mode
from areno.inference.replay import can_replay, replaying, static_cache
from areno.layers.attention.scaled_rope import rope_changes_by
from areno.models.vision.inputs import prompted_with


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


def generate(
    model: Any,
    prompts: Sequence[Sequence[int]],
    *,
    stop_ids: Collection[int],
    max_new_tokens: int,
    temperature: float = 0.0,
    top_p: float = 1.0,
    seeds: Sequence[int] | None = None,
    batch_size: int = 32,
    cuda_graphs: bool = True,
    streamer: Any = None,
    images: Sequence[Sequence[Image]] = (),
    in_step: bool = False,
) -> list[Completion]:
    """Completes each prompt: greedily at temperature 0, else by sampling from softmax(logits / temperature).

    A sample is one of the likeliest tokens that together have the probability `top_p`. The model's own generation
    settings (top-k, penalties) are set aside. Each sample is decided by its entry of `seeds` (default: its index),
    whatever it is batched with, and torch's global generator is not touched.
    `batch_size` is halved until it fits the GPU's memory. A `streamer` of transformers' takes one prompt only.
    `images` has those of each prompt, if any has one.
    With `in_step`, every process of a sharded model makes this call, and runs passes until all have finished.
    """
    seeds = range(len(prompts)) if seeds is None else seeds
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    replay = cuda_graphs and not any(images) and can_replay(base)
    config = GenerationConfig(max_new_tokens=max_new_tokens, eos_token_id=sorted(stop_ids) or None, pad_token_id=0)

    def complete(batch: list[int]) -> list[Completion]:
        input_ids, attention_mask = _pad_left([prompts[index] for index in batch], base.device)
        width = input_ids.shape[1]
        draws = torch.stack([_uniform(seeds[index], max_new_tokens) for index in batch], dim=1)
        chooser = _Chooser(draws.to(base.device), temperature, top_p)
        options: dict[str, Any] = {"attention_mask": attention_mask, "generation_config": config}
        options["logits_processor"] = LogitsProcessorList([chooser])
        if replay:
            # The attention kernels want a mask whose rows are aligned.
            options["past_key_values"] = static_cache(base, -(-(width + max_new_tokens) // 16) * 16)
        ends = {index: (row + 1) * width for row, index in enumerate(batch) if images}
        shown = [image.moved(end - len(prompts[index])) for index, end in ends.items() for image in images[index]]
        with prompted_with(base, input_ids, shown) as extras:
            # Left to itself under FSDP, transformers would wait for the other devices, which may have no prompts left.
            output = model.generate(input_ids=input_ids, streamer=streamer, synced_gpus=in_step, **options, **extras)
        ids = output[:, width:].tolist()
        logprobs = torch.cat(chooser.logprobs, dim=1).tolist()
        return [_cut_at_stop(*own, stop_ids) for own in zip(ids, logprobs, strict=True)]

    waiting = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
    written: dict[int, Completion] = {}
    with evaluation_mode(base), _decoding(base), replaying(base) if replay else nullcontext():
        while batch := waiting[len(written) : len(written) + batch_size]:
            lengths = [len(prompts[index]) for index in batch]
            batch = batch[: _room(base.config.get_text_config(), lengths, max_new_tokens)]
            try:
                written.update(zip(batch, complete(batch), strict=True))
            except torch.OutOfMemoryError:
                if len(batch) == 1:
                    raise
                batch_size = len(batch) // 2
    return [written[index] for index in range(len(prompts))]


class _Chooser:
    """A logits processor that picks each token, notes its log-probability, and leaves greedy search that one choice."""

    def __init__(self, draws: Tensor, temperature: float, top_p: float) -> None:
        self.draws = iter(draws)  # [steps, batch], in (0, 1]
        self.temperature, self.top_p = temperature, top_p
        self.logprobs: list[Tensor] = []  # [batch, 1] for each step

    def __call__(self, input_ids: Tensor, logits: Tensor) -> Tensor:
        probabilities = (logits / (self.temperature or 1)).softmax(-1)
        token = self._draw(probabilities) if self.temperature else logits.argmax(-1, keepdim=True)
        self.logprobs.append(probabilities.gather(-1, token).log())
        return torch.full_like(logits, -torch.inf).scatter_(-1, token, 0.0)

    def _draw(self, probabilities: Tensor) -> Tensor:
        """By inverting the cumulative distribution."""
        cumulative = (probabilities if self.top_p == 1 else _nucleus(probabilities, self.top_p)).cumsum(-1)
        token = torch.searchsorted(cumulative, next(self.draws)[:, None] * cumulative[:, -1:])
        return token.clamp_(max=probabilities.shape[-1] - 1)


def _nucleus(probabilities: Tensor, top_p: float) -> Tensor:
    """With 0 for all but the fewest likeliest tokens that reach `top_p`, and any that tie with the last of them."""
    ranked = probabilities.sort(-1, descending=True).values
    last = (ranked.cumsum(-1)[:, :-1] < top_p).sum(-1, keepdim=True)
    return probabilities * (probabilities >= ranked.gather(-1, last))


def _uniform(seed: int, steps: int) -> Tensor:
    # One spare draw: `generate` may run a step ahead of its stop check.
    return 1 - torch.rand(steps + 1, generator=torch.Generator().manual_seed(seed))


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
    input_ids = [[0] * (width - len(prompt)) + [int(token) for token in prompt] for prompt in prompts]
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
