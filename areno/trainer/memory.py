"""The fastest plan that fits the device: how large a micro-batch is, whether to recompute, and which graphs to keep."""

import gc
import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, Literal

import numpy as np
import psutil
import torch

from areno.data import Dataset, Row, TokenSequence, balance, micro_batches
from areno.data.packing import SLOTS_PER_TOKEN, shared_size
from areno.data.prefixes import TILE, Sharing
from areno.engine import set_checkpointing
from areno.errors import InputError
from areno.layers.experts import active_weights
from areno.ops.stash import LONG_ROW
from areno.recipe import Recipe, method_of
from areno.recipe.methods import Method
from areno.recipe.schema import Train
from areno.trainer.distributed.devices import Devices
from areno.trainer.estimate import MOST_TOKENS, activation_bytes
from areno.trainer.fitting import free_bytes
from areno.trainer.graphs import Shape, host_read
from areno.trainer.schedule import Schedule, completed
from areno.trainer.scorer import Scorer

FEWEST_TOKENS = 512
"""Below this, a smaller micro-batch loses more than recomputing does."""
TOKENS_WHEN_SHARDED = 4096
HEADROOM = 0.9
"""The share of free memory that a plan may use. The rest goes to fragmentation."""
GRAIN = 64
"""Sizes are multiples of this, so that all of them run the same compiled kernels."""
GRAPH_MEMORY = 1.5
"""Times an eager pass's, since graphs hold their memory for good. Twice that where the sampler's cache needs room."""
MOST_GRAPHS = 8
PASSES_PER_GRAPH = 100
"""Capturing a graph costs about as much as its closer fit saves in this many passes."""
LAUNCH_BOUND = 2e12
"""Tokens times weights per layer, below which launching a layer's kernels can take longer than running them."""
ALL_WEIGHTS_WORK = 4
"""A layer that trains all its weights has more products to run than one with adapters, and fewer kernels to launch."""
ROWS_SAMPLED = 4096
ROOM_FOR_BRANCHES = 2
"""Times the longest row, for a micro-batch in which prefixes are shared."""


@dataclass(frozen=True)
class MemoryPlan:
    """How rows go through a device. It changes speed and memory only."""

    micro_batch_tokens: int = 2048
    packing: bool = False
    checkpointing: bool | Literal["offload"] = False
    cuda_graphs: tuple[Shape, ...] = ()
    kept_layers: int = 0
    """So many of the last layers are not recomputed."""
    keeps_attention: bool = False
    """Whether attention over a long row is not recomputed either."""
    sharing: Sharing | None = None
    """Set if common prefixes are computed once. A micro-batch's tokens are then counted without the repeats."""

    def apply(self, model: Any) -> None:
        set_checkpointing(model, self.checkpointing, kept_layers=self.kept_layers, keeps_attention=self.keeps_attention)


def plan_memory(
    recipe: Recipe, scorer: Scorer, schedule: Schedule, devices: Devices, *, packing: bool, capturable: bool,
    sharing: Sharing | None = None,
) -> MemoryPlan:  # fmt: skip
    """Call it once the optimiser's state is allocated. On a GPU it tries passes out, which spoils the gradients."""
    settings, device, method = recipe.train, devices.device, method_of(recipe)
    steps = _likely_steps(schedule, method)
    shares = [share for rows in steps for share in balance(rows, devices.count, sharing) if share]
    visited = schedule.visited()
    lengths = schedule.data.column("longest" if method.splits_rows else "tokens")[visited]
    longest_row = int(lengths.max())
    longest = min(longest_row, schedule.data.longest)  # of a sequence; a row may have several
    if sharing and not method.splits_rows:
        longest_row = _largest_when_shared(schedule.data, visited, lengths, sharing)
    largest = _round_up(max(shared_size(share, sharing) if sharing else _size(share, packing) for share in shares))
    if method.new_tokens:  # these rows are only the prompts
        longest_row = longest = longest + method.new_tokens
        largest = _round_up(longest * settings.batch_size * method.completions)
    candidates = _candidates(settings, device, largest, longest_row, packing, sharing)

    if device.type != "cuda":
        fits = partial(_fits_host, scorer, longest_row=longest_row)
        return devices.on_main(
            lambda: _recomputing_least(next(filter(fits, candidates), candidates[-1]), settings, scorer, fits)
        )
    if longest >= LONG_ROW:
        keeps = partial(_has_room_for_attention, scorer, longest_row * devices.count)
        candidates = devices.on_main(lambda: [replace(plan, keeps_attention=keeps(plan)) for plan in candidates])
    if settings.parallel == "fsdp":  # running out of memory halfway through a sharded pass cannot be undone
        return next((plan for plan in candidates if plan.checkpointing), candidates[0])

    buckets = sum(weight.nbytes for weight in scorer.parameters() if weight.requires_grad) if devices.joined else 0
    room = min(devices.each(free_bytes)) * HEADROOM - buckets  # DDP's, of gradients
    generator = torch.cuda.get_rng_state()

    @cache
    def peak(plan: MemoryPlan, releases: bool) -> float:
        return max(devices.each(partial(_try_out, scorer, plan, longest, longest_row, releases)))

    def fits_card(plan: MemoryPlan) -> bool:
        """A step of one micro-batch starts without gradients, if they are freed between steps."""
        return peak(plan, not (recipe.lora or devices.joined) and plan.micro_batch_tokens >= largest) <= room

    plan = next(filter(fits_card, candidates), None)
    if plan is None:
        row = schedule.data[int(visited[lengths.argmax()])]
        _check_longest_row(scorer, row, longest, longest_row, packing, devices)
        return candidates[-1]
    # Each graph draws its own random numbers, so a layer that the backward graph runs again would get another dropout.
    redraws = plan.checkpointing and not torch.equal(generator, torch.cuda.get_rng_state())
    copies = plan.checkpointing == "offload" or plan.keeps_attention
    wish = capturable and packing and not (redraws or copies) and recipe.engine.cuda_graphs

    def is_worth_graphs(other: MemoryPlan) -> bool:
        """The next smaller micro-batch with graphs is faster than this one waiting for the host."""
        trial = scorer.collate([filler(16)], target_count=16).to(device)
        factor = GRAPH_MEMORY * (2 if method.new_tokens else 1)
        has_room = other.checkpointing == plan.checkpointing and factor * peak(other, False) <= room
        return has_room and (other == plan or not any(devices.each(partial(host_read, scorer, trial))))

    captured = plan if wish is True else None
    if wish == "auto" and _launch_bound(scorer, _passes(shares, plan), adapted=bool(recipe.lora)):
        captured = next(filter(is_worth_graphs, candidates[candidates.index(plan) :][:2]), None)
    if captured is None:
        return _recomputing_least(plan, settings, scorer, fits_card)
    passes = _passes(shares, captured)
    count = schedule.steps * len(passes) // len(shares)
    return replace(captured, cuda_graphs=graph_shapes(passes, captured.micro_batch_tokens, count))


def graph_shapes(passes: Sequence[Shape], most_tokens: int, count: int) -> tuple[Shape, ...]:
    """A few shapes that waste little on passes like these, and one that holds any. More for a run of more passes."""
    largest = _round_up(most_tokens)
    shapes = {Shape(largest, largest, _most_tiles(largest) if any(shape.tiles for shape in passes) else 0)}
    usual = sorted(shape for shape in passes if shape.tokens <= most_tokens)
    usual = usual[: math.ceil(0.98 * len(usual))]
    size = math.ceil(len(usual) / min(MOST_GRAPHS - 1, 1 + count // PASSES_PER_GRAPH)) or 1
    for start in range(0, len(usual), size):
        tokens, targets, tiles = np.max(usual[start : start + size], axis=0).tolist()
        shapes.add(Shape(_round_up(tokens), _round_up(targets), tiles))
    return tuple(sorted(shapes))


def filler(length: int) -> Row:
    """A row of made-up tokens, all trained."""
    return Row((TokenSequence(np.arange(length, dtype=np.int32) % 16, np.arange(length) > 0),))


def _likely_steps(schedule: Schedule, method: Method) -> list[list[Row]]:
    """Some steps' rows. Completions are not known yet, so they get lengths all the way up to their limit."""
    if not method.new_tokens:
        return schedule.sample(ROWS_SAMPLED, apart=method.splits_rows)
    steps = schedule.sample(ROWS_SAMPLED // (MOST_GRAPHS * method.completions) + 1, apart=method.splits_rows)
    lengths = [math.ceil(method.new_tokens * (1 - part / MOST_GRAPHS)) for part in range(MOST_GRAPHS)]
    return [completed(rows, method.completions, length) for rows in steps for length in lengths]


def _candidates(
    settings: Train, device: torch.device, largest: int, longest_row: int, packing: bool, sharing: Sharing | None
) -> list[MemoryPlan]:
    """The plans that the recipe allows, fastest first. None makes room for more than the `largest` step has."""
    if settings.micro_batch_tokens == "auto":
        most = MOST_TOKENS.get(device.type, MOST_TOKENS["cpu"])
        if sharing:  # or a long trunk would be computed again for each of its branches
            most = max(most, _round_up(ROOM_FOR_BRANCHES * longest_row))
        sizes = [min(largest, most, TOKENS_WHEN_SHARDED if settings.parallel == "fsdp" else most)]
        floor = max(FEWEST_TOKENS, _round_up(longest_row))
        while sizes[-1] > floor:
            sizes.append(max(_round_up(sizes[-1] // 2), floor))
    else:
        sizes = [min(largest, settings.micro_batch_tokens)]
    modes: Any = (False, True, "offload") if settings.checkpointing == "auto" else (settings.checkpointing,)
    return [MemoryPlan(tokens, packing, mode, sharing=sharing) for mode in modes for tokens in sizes]


def _largest_when_shared(data: Dataset, indices: np.ndarray, lengths: np.ndarray, sharing: Sharing) -> int:
    """A size that none of these rows exceeds, once its own sequences share. Only the longest rows are read."""
    largest = 0
    for count, place in enumerate(np.argsort(-lengths, kind="stable")):
        if count == ROWS_SAMPLED or lengths[place] <= largest:
            return max(largest, int(lengths[place]))
        size = shared_size([data[int(indices[place])]], sharing)
        largest = max(largest, min(size, int(lengths[place])))
    return largest


def _recomputing_least(
    plan: MemoryPlan, settings: Train, scorer: Scorer, fits: Callable[[MemoryPlan], bool]
) -> MemoryPlan:
    """The plan with as many layers kept as fit, if recomputing was the planner's choice."""
    if settings.checkpointing != "auto" or plan.checkpointing is not True:
        return plan
    counts = range(1, scorer.model.config.get_text_config().num_hidden_layers)
    return replace(plan, kept_layers=bisect_left(counts, True, key=lambda n: not fits(replace(plan, kept_layers=n))))


def _has_room_for_attention(scorer: Scorer, tokens: int, plan: MemoryPlan) -> bool:
    """On the host, beside any offloaded inputs. Pinned memory comes in powers of two, so each may take double."""
    config = scorer.model.config.get_text_config()
    size = config.num_hidden_layers * max(tokens, plan.micro_batch_tokens) * config.hidden_size * scorer.dtype.itemsize
    needed = 2 * size * (2 if plan.checkpointing == "offload" else 1)
    return bool(plan.checkpointing) and needed <= psutil.virtual_memory().available * HEADROOM


def _check_longest_row(
    scorer: Scorer, row: Row, longest: int, longest_row: int, packing: bool, devices: Devices
) -> None:
    """Raises if the row runs out of memory even on the leanest plan, to which a step would fall back."""

    def runs(share: int) -> bool:
        trial = partial(_try_out, scorer, MemoryPlan(1, packing, "offload"), longest // share, longest_row // share)
        return max(devices.each(trial)) < math.inf

    if not runs(1):
        share = next(filter(runs, (2**halvings for halvings in range(1, (longest // GRAIN).bit_length()))), None)
        limit = f"`data.max_length: {longest // share}` would fit" if share else "Shorter rows do not fit either"
        raise InputError(
            f"{row.where} needs a pass over {longest_row:,} tokens, which does not fit on {devices.name} even with "
            f"offloaded checkpoints. {limit}; LoRA with `model.quantize: nf4` leaves the most room"
        )


def _size(rows: Sequence[Row], packing: bool) -> int:
    """The tokens in a micro-batch of all these rows, padding included."""
    lengths = [len(sequence) for row in rows for sequence in row.sequences]
    return sum(lengths) if packing else len(lengths) * max(lengths)


def _passes(shares: Sequence[Sequence[Row]], plan: MemoryPlan) -> list[Shape]:
    groups = (rows for share in shares for rows in micro_batches(share, plan.micro_batch_tokens, sharing=plan.sharing))
    return [Shape.of(rows, plan.sharing) for rows in groups]


def _most_tiles(tokens: int) -> int:
    return math.ceil(tokens * SLOTS_PER_TOKEN / TILE)


def _try_out(scorer: Scorer, plan: MemoryPlan, longest: int, longest_row: int, releases: bool = False) -> float:
    """The bytes that the worst micro-batch takes, beyond what is held between passes."""
    tokens = _round_up(max(plan.micro_batch_tokens, longest_row))
    rows = [filler(longest)] * max(1, tokens // longest)
    size: dict[str, Any] = {"length": tokens, "target_count": tokens} if plan.packing else {}
    if plan.sharing:  # these rows are all alike, and must still fill the batch
        size |= {"sharing": plan.sharing._replace(shortest=longest + 1), "tile_count": _most_tiles(tokens)}
    batch = scorer.collate(rows, packing=plan.packing, **size).to(torch.device("cuda"))
    plan.apply(scorer.model)
    before, taken = torch.cuda.memory_allocated(), math.inf
    if releases:
        scorer.zero_grad()
    torch.cuda.reset_peak_memory_stats()
    with suppress(torch.OutOfMemoryError):
        scorer.rehearse(batch)
        taken = torch.cuda.max_memory_allocated() - before
    if taken == math.inf:
        gc.collect()
        torch.cuda.empty_cache()
    for weight in scorer.parameters():
        if weight.requires_grad and weight.grad is None:
            weight.grad = torch.zeros_like(weight)
    return taken


def _fits_host(scorer: Scorer, plan: MemoryPlan, longest_row: int) -> bool:
    """By estimate, since the system kills a process that tries too much."""
    tokens = max(plan.micro_batch_tokens, longest_row)
    needed = activation_bytes(
        scorer.model,
        tokens,
        scorer.dtype,
        fused=False,
        checkpointing=bool(plan.checkpointing),
        kept_layers=plan.kept_layers,
    )
    return needed <= psutil.virtual_memory().available * HEADROOM


def _launch_bound(scorer: Scorer, passes: Sequence[Shape], *, adapted: bool) -> bool:
    per_layer = active_weights(scorer.model) / scorer.model.config.get_text_config().num_hidden_layers
    return np.mean([shape.tokens for shape in passes]) * per_layer * (1 if adapted else ALL_WEIGHTS_WORK) < LAUNCH_BOUND


def _round_up(tokens: int) -> int:
    return -(-tokens // GRAIN) * GRAIN
