"""`areno.sample`: checks a caller's arguments, and samples from a model that may or may not be patched."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch

from areno.engine import patch
from areno.engine.probe import precision
from areno.engine.registry import unwrapped
from areno.errors import InputError
from areno.inference.completion import Completion
from areno.inference.generation import generate
from areno.layers.role import role_of
from areno.models.precision import autocast


def sample(
    model: Any, prompts: Iterable[Any], max_new_tokens: int, n: int, temperature: float, top_p: float,
    stop_ids: Iterable[int], seed: int,
) -> list[list[Completion]]:  # fmt: skip
    root = unwrapped(model)
    for name, value, is_right, expected in (
        ("max_new_tokens", max_new_tokens, isinstance(max_new_tokens, Integral) and max_new_tokens > 0, "1 or more"),
        ("n", n, isinstance(n, Integral) and n > 0, "1 or more"),
        ("temperature", temperature, isinstance(temperature, Real) and 0 <= temperature < math.inf, "0 or more"),
        ("top_p", top_p, isinstance(top_p, Real) and 0 < top_p <= 1, "a number above 0, up to 1"),
        ("seed", seed, isinstance(seed, Integral) and seed >= 0, "a whole number, 0 or more"),
        ("model", type(root).__name__, root.can_generate(), "one with a language-model head"),
    ):
        if not is_right:
            raise InputError(f"{name}: expected {expected}, got {value!r:.60}.")
    vocabulary = root.get_input_embeddings().num_embeddings
    stops = _ids([stop_ids] if isinstance(stop_ids, Integral) else stop_ids, "stop_ids", vocabulary)
    rows = [_ids(prompt, f"prompts[{index}]", vocabulary) for index, prompt in enumerate(prompts)]
    if [] in rows:
        raise InputError(f"prompts[{rows.index([])}] is empty, and a model needs a token to go on from.")

    with ExitStack() as stack:
        if not any(map(role_of, root.modules())):
            stack.callback(patch(model).undo)
        if not torch.is_autocast_enabled(root.device.type):
            stack.enter_context(autocast(root.device, precision(root)))
        # The wrappers of torch.compile and DDP have no part in sampling.
        inner = next(module for module in model.modules() if "generate" in dir(type(module)))
        completions = generate(
            inner, [row for row in rows for _ in range(n)], seeds=list(_seeds(rows, int(n), int(seed))),
            stop_ids=set(stops), max_new_tokens=int(max_new_tokens), temperature=temperature, top_p=top_p,
        )  # fmt: skip
    return [completions[start : start + n] for start in range(0, len(completions), n)]


def _ids(given: Any, name: str, vocabulary: int) -> list[int]:
    ids = given.tolist() if hasattr(given, "tolist") else given
    ids = list(ids) if isinstance(ids, Iterable) and not isinstance(ids, str) else None
    if ids is None or not all(isinstance(token, Integral) for token in ids):
        raise InputError(f"{name}: expected a list of token ids, as from tokenizer.encode, got {given!r:.60}.")
    if outside := [token for token in ids if not 0 <= token < vocabulary]:
        raise InputError(f"{name}: the model has no token {outside[0]}; its ids go from 0 to {vocabulary - 1}.")
    return list(map(int, ids))


def _seeds(prompts: list[list[int]], n: int, seed: int) -> Iterator[int]:
    """They follow from a prompt's ids and not from its place, so other prompts change nothing. A repeat gets others."""
    repeats: Counter[tuple[int, ...]] = Counter()
    for prompt in map(tuple, prompts):
        repeats[prompt] += 1
        entropy = np.array([repeats[prompt], len(prompt), *prompt], dtype=np.uint32)
        yield from np.random.SeedSequence(entropy, spawn_key=[seed]).generate_state(n).tolist()
