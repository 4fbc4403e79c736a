"""Knowledge distillation (Hinton et al., 2015): the student learns a teacher's whole next-token distribution.

The loss is the mean divergence between the two, over the data's trained tokens or, on policy, over tokens that the
student has just sampled (Agarwal et al., 2023). No gradient goes through the sampling.
"""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from areno.data import Prepared, Row
from areno.data.batch import Batch
from areno.engine import Needs, Scores
from areno.engine.scoring import Teacher
from areno.models.teacher import check_teacher, load_teacher
from areno.objectives.objective import Objective, Once, Policy
from areno.objectives.sampling import sampler, seeds
from areno.recipe import method_of
from areno.rl.episodes import Episode, Player


class Distill(Objective):
    def check(self, data: Prepared) -> None:
        (self._teacher,) = method_of(self.recipe).frozen_models
        check_teacher(self._teacher, self.recipe)
        self._player = Player(data.encoder)

    def load_frozen(self, dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
        settings, teacher = self.recipe.distill, load_teacher(self._teacher, dtype, device)
        self.needs = Needs(temperature=settings.temperature, teacher=Teacher(teacher, settings.divergence))
        return {"teacher": teacher}

    def start(self, policy: Policy, data: Prepared, once: Once, visited: Sequence[int]) -> None:
        self._sampler = sampler(policy.model, self.recipe)

    def collect(self, policy: Policy, rows: Sequence[Row], step: int) -> tuple[Sequence[Row], dict[str, Any]]:
        if not self.recipe.distill.on_policy:
            return [part for row in rows for part in row.apart()], {}
        episodes = self._sample(policy, rows, step)
        notes = {
            "completion_tokens": fmean(len(episode.ids) for episode in episodes),
            "truncated": fmean(episode.truncated for episode in episodes),
        }
        return [Row((own.sequence,), own.row.file, own.row.line, own.row.index) for own in episodes], notes

    def loss(self, rows: Sequence[Row], batch: Batch, scores: Scores) -> dict[str, Tensor]:
        assert scores.divergence is not None
        return {"loss": scores.divergence.sum(), "student_loss": -scores.logprobs.sum()}

    def _sample(self, policy: Policy, rows: Sequence[Row], step: int) -> list[Episode]:
        settings = self.recipe.distill

        def work(share: Sequence[tuple[int, Row]]) -> list[Episode]:
            own = [row for _, row in share]
            with self._sampler.sampling(temperature=settings.temperature) as complete:
                return self._player.play(own, seeds(self.recipe, step, share), complete, settings.max_new_tokens)

        with policy.generating():
            return policy.spread(work, list(enumerate(rows)))
