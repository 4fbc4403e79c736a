"""Decides whether areno's own decoder may sample from a model, and proves it on that very model and device.

Three rows share a prompt, and then go their own ways: a token, several, and a token again. Each block must give what it
gives in a training pass over the whole rows. That output then takes its place, so that depth does not amplify rounding.
"""

import logging
from collections import defaultdict, deque
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from areno.engine.blocks import after_each_block
from areno.engine.probe import some_tokens, tolerance_for
from areno.engine.registry import unwrapped
from areno.inference.decoder import Decoder
from areno.layers.attention.scaled_rope import rope_changes_by
from areno.layers.head import Head
from areno.layers.role import role_of
from areno.ops.backend import compute_dtype, use_triton_products
from areno.ops.decoding.cache import Place

log = logging.getLogger(__name__)

ROWS, PROMPT = 3, 5
PASSES = (slice(0, PROMPT), slice(PROMPT, 6), slice(6, 9), slice(9, 10))

_verdicts: WeakKeyDictionary[Any, dict[Any, bool]] = WeakKeyDictionary()


def can_decode(model: Any, length: int) -> bool:
    """Whether rows of up to `length` tokens may go through a `Decoder`. The proof is run once for a model."""
    root = unwrapped(model)
    head, weight = role_of(root), root.get_output_embeddings().weight
    if (
        not isinstance(head, Head)
        or role_of(root.get_submodule(head.backbone)) is None
        or not _has_plain_adapters(model)
    ):
        return False
    if weight.is_cuda and not use_triton_products(weight):  # `generate` can at least be replayed
        return False
    roles = {module: role for module in root.modules() if (role := role_of(module))}
    length = max(length, PASSES[-1].stop)
    if any(role.longest_continued(module) < length for module, role in roles.items()):
        return False
    if rope_changes_by(root.config.get_text_config(), length):  # the cache would hold keys of other frequencies
        return False

    verdicts, setting = _verdicts.setdefault(root, {}), (weight.device, compute_dtype(weight), *roles.values())
    if setting not in verdicts:
        if fault := _fault(model):
            log.warning("sampling through transformers' generate, which is slower: %s", fault)
        verdicts[setting] = fault is None
    return verdicts[setting]


def _has_plain_adapters(model: Any) -> bool:
    """PEFT's other methods need its own forward, as for a learnt prompt."""
    configs = getattr(model, "peft_config", {}).values()
    return all(config.peft_type == "LORA" and not config.alora_invocation_tokens for config in configs)


def _fault(model: Any) -> str | None:
    try:
        return _mismatch(model)
    except torch.OutOfMemoryError:  # which says nothing of the decoder
        raise
    except Exception as error:  # as from a layer that takes no `continuation`, or a kernel that does not compile
        return f"a trial of areno's decoder failed: {error!r:.200}"


def _mismatch(model: Any) -> str | None:
    """How decoding departs from a training pass, if it does."""
    root, length, decoder = unwrapped(model), PASSES[-1].stop, Decoder(model, cuda_graphs=False)
    ids = some_tokens(root, ROWS * length).view(ROWS, length)
    ids[:, :PROMPT] = ids[0, :PROMPT]
    truths: dict[str, deque[Tensor]] = defaultdict(deque)  # a block may run more than once in a pass
    gaps: list[tuple[str, Tensor]] = []

    def record(path: str, hidden: Tensor) -> Tensor:
        if hidden.shape[:2] == ids.shape:
            truths[path].append(hidden.clone())
        return hidden

    def compare(path: str, hidden: Tensor) -> Tensor:
        if path not in truths:
            return hidden
        truth = truths[path][0][: len(hidden), part].to(hidden, copy=True)
        truths[path].rotate(-1)
        errors = (hidden - truth).float().flatten(2).norm(dim=2) / truth.float().flatten(2).norm(dim=2).clamp_min(1e-30)
        gaps.append((path, errors.median()))  # rounding can tip a router's near tie, and send one token elsewhere
        return truth

    with after_each_block(root, record):
        inputs = {"input_ids": ids, "position_ids": torch.arange(length, device=ids.device).expand_as(ids)}
        role_of(root).run_backbone(root, inputs)  # type: ignore[union-attr]
    decoder.cache.resize(ROWS * length, ROWS)
    with after_each_block(root, compare):
        for part in PASSES:
            places = [Place(row, 0, PROMPT, PROMPT + row * (length - PROMPT), part.start) for row in range(ROWS)]
            if part.start:
                decoder.read(ids[:, part].tolist(), places)
            else:
                decoder.read(ids[:1, part].tolist(), places[:1])
                decoder.cache.copy_states(ids.new_zeros(ROWS), torch.arange(ROWS, device=ids.device))

    is_narrow = compute_dtype(root.get_output_embeddings().weight).itemsize == 2  # also float32 weights under autocast
    tolerance = max(tolerance_for(root), 0.1 * is_narrow)
    for (path, _), gap in zip(gaps, torch.stack([gap for _, gap in gaps]).tolist(), strict=True):
        if not gap <= tolerance:
            return f"with areno's cache, {path} is {gap:.1%} off its result in training"
    return None
