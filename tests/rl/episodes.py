"""Rows, episodes and rewards without a run."""

import functools
import json
import tempfile
from dataclasses import replace
from pathlib import Path

from areno.data import Encoder, prepare
from areno.inference.completion import Completion
from areno.recipe import load_recipe
from areno.recipe.from_python import GivenReward
from areno.recipe.schema import Reward
from areno.rl.episodes import Player
from areno.rl.rewards import Rewards
from tests import tiny


@functools.cache
def player():
    return Player(Encoder(tiny.tokenizer()))


def row(**columns):
    """As if it were line 7 of a.jsonl."""
    return _row(json.dumps(columns if "messages" in columns else {"prompt": "Hi"} | columns))


@functools.cache
def _row(line):
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "a.jsonl")).write_text(line)
        recipe = load_recipe({"model": "any", "data": str(file), "method": "grpo", "grpo": {"rewards": "valid_json"}})
        return replace(prepare(recipe, tiny.tokenizer(), quiet=True).train[0], file="a.jsonl", line=7)


def completion(text):
    encoder = player().encoder
    ids = [*encoder.tokenizer.encode(text, add_special_tokens=False), encoder.stop_ids[0]]
    return Completion(ids, truncated=False, logprobs=[-1.0] * len(ids))


def episode(text, **columns):
    return player().answered(row(**columns), completion(text))


def rewards_of(*entries, **settings):
    """Of entries as a recipe has them, or of functions, which take the `settings`."""
    return Rewards(
        [
            GivenReward(name=f"python:{entry.__name__}", function=entry, **settings)
            if callable(entry)
            else Reward.model_validate(entry)
            for entry in entries
        ],
        player(),
    )
