"""GRPO's update without its sampling, as a method of one's own: each row is a prompt and a given completion."""

from collections.abc import Sequence
from typing import Any

import torch

import areno
from areno.data import Row
from areno.objectives.grpo import GRPO, Rollout
from areno.objectives.objective import Policy
from areno.recipe import Recipe


class Update(areno.Objective):
    needs, loss = areno.Needs(entropy="detached", float32_logits=True), GRPO.loss

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self.settings = recipe.grpo

    def collect(self, policy: Policy, rows: Sequence[Row], step: int) -> tuple[Sequence[Row], dict[str, Any]]:
        return [
            Rollout(row.sequences, advantage=(-1) ** row.index, sampler_logprobs=torch.full((row.target_count,), -9.0))
            for row in rows
        ], {}
