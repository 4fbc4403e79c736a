"""Sampling from a model with adapters, by one sampler that is called again and again, as in a run."""

from itertools import chain, repeat
from typing import Any

import torch

from areno.inference.generation import Sampler
from areno.models.precision import autocast
from areno.ops.decoding.cache import Cache
from benchmarks import bench
from benchmarks.cases import Figures
from benchmarks.models import Setup, peer_model, tokenizer


def sample(contender: str, new_tokens: tuple[int, int], batches: int = 1, **options: Any) -> Figures:
    """Every prompt is another one, and gets a number of tokens from the range `new_tokens`.

    `stock` is not patched, so it takes transformers' `generate`. The time of a token includes reading the prompts.
    Several `batches` take long, so their warm-up samples a few tokens for each prompt.
    """
    setup = Setup.of(contender, options)
    model, count = peer_model("patch" if contender == "areno" else contender, setup), setup.rows * batches
    prompts = torch.randint(20, len(tokenizer()), (count, setup.length)).tolist()
    limits = torch.linspace(*new_tokens, count).round().int()[torch.randperm(count)].tolist()
    sampler, floors = Sampler(model, batch_size=setup.rows), []
    short = [1 + limit // 8 for limit in limits[: 2 * setup.rows]]
    calls = chain([short] * (setup.warm + 1 if batches > 1 else 0), repeat(limits))

    def call() -> None:
        own = next(calls)
        with autocast(bench.DEVICE, bench.DTYPE), sampler.sampling() as complete:
            complete(prompts[: len(own)], stop_ids=(), max_new_tokens=own, temperature=1.0)
            if not floors and sampler.cache.slots:
                floors.append(bytes_moved(model, sampler.cache, setup.rows, setup.length + sum(new_tokens) / 4))

    figures = setup.measure(bench.repeating(call))
    ms = float(figures["ms"]) * setup.rows / sum(limits)
    figures |= {"ms a token": bench.digits(ms), "Tokens a second": f"{1e3 * setup.rows / ms:,.0f}"}
    return figures | ({"Over the floor": f"{ms / bench.copy_ms(floors[0]):.2f}"} if floors else {})


def bytes_moved(model: Any, cache: Cache, rows: int, length: float) -> int:
    """In a step of a dense model: the frozen matrices once, each row's keys and values, and its states both ways."""
    matrices = [module.weight for module in model.modules() if type(module) is torch.nn.Linear]
    token, slot = (sum(own.tensor[0].nbytes for own in kind.values()) for kind in (cache.by_token, cache.by_slot))
    frozen = sum(weight.nbytes for weight in matrices if not weight.requires_grad)
    return frozen + round(rows * (length * token + 2 * slot))
