"""The fastest plan that fits the device: how large a micro-batch is, whether to recompute, and which graphs to keep."""

import gc
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, Literal

import numpy as np
import psutil
import torch

from areno.data import Row, TokenSequence, balance, micro_batches
from areno.engine import set_checkpointing
from areno.recipe import Recipe, method_of
from areno.recipe.schema import Train
from areno.trainer.distributed.devices import Devices
from areno.trainer.estimate import MOST_TOKENS, activation_bytes
from areno.trainer.graphs import Shape, host_read
from areno.trainer.schedule import Schedule
from areno.trainer.scorer import Scorer

FEWEST_TOKENS = 512
"""Below this, a smaller micro-batch loses more than recomputing does."""
TOKENS_WHEN_SHARDED = 4096
HEADROOM = 0.9
"""The share of free memory that a plan may use. The rest goes to fragmentation."""
GRAIN = 64
"""Sizes are multiples of this, so that all of them run the same compiled kernels."""
GRAPH_MEMORY = 1.5
"""Times an eager pass's: graphs hold their memory for good, and sampling needs its own beside it."""
MOST_GRAPHS = 8
PASSES_PER_GRAPH = 100
"""Capturing a graph costs about as much as its closer fit saves in this many passes."""
LAUNCH_BOUND = 2e12
"""Tokens times weights per layer, below which launching a layer's kernels can take longer than running them."""
ROWS_SAMPLED = 4096


@dataclass(frozen=True)
class MemoryPlan:
    """How rows go through a device. It changes speed and memory only."""

    micro_batch_tokens: int = 2048
    packing: bool = False
    checkpointing: bool | Literal["offload"] = False
    cuda_graphs: tuple[Shape, ...] = ()


def plan_memory(
    recipe: Recipe, scorer: Scorer, schedule: Schedule, devices: Devices, *, packing: bool, capturable: bool
) -> MemoryPlan:
    """Call it once the optimiser's state is allocated. On a GPU it tries passes out, which spoils the gradients."""
    settings, device, method = recipe.train, devices.device, method_of(recipe)
    shares = _sample_shares(schedule, devices.count, method.splits_rows)
    longest_row = int(schedule.data.column("longest" if method.splits_rows else "tokens")[schedule.visited()].max())
    longest = min(longest_row, schedule.data.longest)  # of a sequence; a row may have several
    largest = _round_up(max(_size(share, packing) for share in shares))
    if method.new_tokens:  # these rows are only the prompts
        longest_row = longest = longest + method.new_tokens
        largest = _round_up(longest * settings.batch_size * method.completions)
    candidates = _candidates(settings, device, largest, longest_row, packing)

    if device.type != "cuda":
        fitting = (plan for plan in candidates if _fits_host(scorer, plan, longest_row))
        return devices.on_main(lambda: next(fitting, candidates[-1]))
    if settings.parallel == "fsdp":  # running out of memory halfway through a sharded pass cannot be undone
        return next((plan for plan in candidates if plan.checkpointing), candidates[0])

    buckets = sum(weight.nbytes for weight in scorer.parameters() if weight.requires_grad) if devices.joined else 0
    room = min(devices.each(_free_bytes)) * HEADROOM - buckets  # DDP's, of gradients
    generator = torch.cuda.get_rng_state()

    @cache
    def peak(plan: MemoryPlan) -> float:
        return max(devices.each(partial(_try_out, scorer, plan, longest, longest_row, device)))

    plan = next((plan for plan in candidates if peak(plan) <= room), candidates[-1])
    wish = recipe.engine.cuda_graphs
    if not (wish and capturable and packing) or plan.checkpointing == "offload":
        return plan
    # Each graph draws its own random numbers, so a layer that the backward graph runs again would get another dropout.
    if plan.checkpointing and not torch.equal(generator, torch.cuda.get_rng_state()):
        return plan
    if wish == "auto":
        if method.new_tokens or not _launch_bound(scorer, _passes(shares, plan)):
            return plan
        # The next smaller micro-batch with graphs is faster than this one waiting for the host.
        sizes = [other for other in candidates[candidates.index(plan) :] if other.checkpointing == plan.checkpointing]
        roomy = next((other for other in sizes[:2] if GRAPH_MEMORY * peak(other) <= room), None)
        trial = scorer.collate([filler(16)], target_count=16).to(device)
        if roomy is None or (roomy != plan and any(devices.each(partial(host_read, scorer, trial)))):
            return plan
        plan = roomy
    passes = _passes(shares, plan)
    count = schedule.steps * len(passes) // len(shares)
    return replace(plan, cuda_graphs=graph_shapes(passes, plan.micro_batch_tokens, count))


def graph_shapes(passes: Sequence[Shape], most_tokens: int, count: int) -> tuple[Shape, ...]:
    """A few shapes that waste little on passes like these, and one that holds any. More for a run of more passes."""
    largest = _round_up(most_tokens)
    shapes = {Shape(largest, largest)}
    usual = sorted(shape for shape in passes if shape.tokens <= most_tokens)
    usual = usual[: math.ceil(0.98 * len(usual))]
    size = math.ceil(len(usual) / min(MOST_GRAPHS - 1, 1 + count // PASSES_PER_GRAPH)) or 1
    for start in range(0, len(usual), size):
        tokens, targets = np.max(usual[start : start + size], axis=0).tolist()
        shapes.add(Shape(_round_up(tokens), _round_up(targets)))
    return tuple(sorted(shapes))


def filler(length: int) -> Row:
    """A row of made-up tokens, all trained."""
    return Row((TokenSequence(np.arange(length, dtype=np.int32) % 16, np.arange(length) > 0),))


def _candidates(
    settings: Train, device: torch.device, largest: int, longest_row: int, packing: bool
) -> list[MemoryPlan]:
    """The plans that the recipe allows, fastest first. None makes room for more than the `largest` step has."""
    if settings.micro_batch_tokens == "auto":
        most = MOST_TOKENS.get(device.type, MOST_TOKENS["cpu"])
        sizes = [min(largest, most, TOKENS_WHEN_SHARDED if settings.parallel == "fsdp" else most)]
        floor = max(FEWEST_TOKENS, _round_up(longest_row))
        while sizes[-1] > floor:
            sizes.append(max(_round_up(sizes[-1] // 2), floor))
    else:
        sizes = [min(largest, settings.micro_batch_tokens)]
    modes: Any = (False, True, "offload") if settings.checkpointing == "auto" else (settings.checkpointing,)
    return [MemoryPlan(tokens, packing, checkpointing) for checkpointing in modes for tokens in sizes]


def _size(rows: Sequence[Row], packing: bool) -> int:
    """The tokens in a micro-batch of all these rows, padding included."""
    lengths = [len(sequence) for row in rows for sequence in row.sequences]
    return sum(lengths) if packing else len(lengths) * max(lengths)


def _sample_shares(schedule: Schedule, devices: int, splits_rows: bool) -> list[list[Row]]:
    """What one device gets in each of some steps from all over the first epoch."""
    size = schedule.settings.batch_size
    steps = min(schedule.steps, math.ceil(len(schedule.data) / size))
    stride = math.ceil(steps * size / ROWS_SAMPLED)
    batches = [schedule.rows(step) for step in range(1, steps + 1, stride)]
    if splits_rows:
        batches = [[part for row in rows for part in row.apart()] for rows in batches]
    return [share for rows in batches for share in balance(rows, devices) if share]


def _passes(shares: Sequence[Sequence[Row]], plan: MemoryPlan) -> list[Shape]:
    return [Shape.of(rows) for share in shares for rows in micro_batches(share, plan.micro_batch_tokens)]


def _try_out(scorer: Scorer, plan: MemoryPlan, longest: int, longest_row: int, device: torch.device) -> float:
    """The bytes that the worst micro-batch takes, beyond what is held between passes."""
    tokens = _round_up(max(plan.micro_batch_tokens, longest_row))
    rows = [filler(longest)] * max(1, tokens // longest)
    size = {"length": tokens, "target_count": tokens} if plan.packing else {}
    batch = scorer.collate(rows, packing=plan.packing, **size).to(device)
    set_checkpointing(scorer.model, plan.checkpointing)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    try:
        scorer.rehearse(batch)
        return torch.cuda.max_memory_allocated() - before
    except torch.OutOfMemoryError:
        pass
    gc.collect()
    torch.cuda.empty_cache()
    return math.inf


def _free_bytes() -> float:
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    cap = torch.cuda.get_per_process_memory_fraction(torch.cuda.current_device()) * total
    return min(free, cap - torch.cuda.memory_reserved())


def _fits_host(scorer: Scorer, plan: MemoryPlan, longest_row: int) -> bool:
    """By estimate, since the system kills a process that tries too much."""
    tokens = max(plan.micro_batch_tokens, longest_row)
    needed = activation_bytes(scorer.model, tokens, scorer.dtype, fused=False, checkpointing=bool(plan.checkpointing))
    return needed <= psutil.virtual_memory().available * HEADROOM


def _launch_bound(scorer: Scorer, passes: Sequence[Shape]) -> bool:
    per_layer = scorer.model.num_parameters() / scorer.model.config.get_text_config().num_hidden_layers
    return np.mean([shape.tokens for shape in passes]) * per_layer < LAUNCH_BOUND


def _round_up(tokens: int) -> int:
    return -(-tokens // GRAIN) * GRAIN
