"""Group relative policy optimisation (Shao et al., 2024), with the loss averaged over tokens.

A completion's advantage A is its reward, standardised within the group sampled for its prompt. With
ratio = policy / sampling policy and d = log reference - log policy, each of its tokens adds

    -min(ratio A, clip(ratio, 1 - clip, 1 + clip) A) + kl ratio (exp(d) - d - 1)
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean, stdev
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from areno.data import Encoder, Prepared, Row, TokenSequence
from areno.data.batch import Batch
from areno.engine import Needs, Scores
from areno.inference.generation import Completion, generate
from areno.objectives.objective import Objective, Once, Policy
from areno.objectives.reference import StartingWeights, disable_dropout
from areno.recipe import Recipe
from areno.rl.rewards import Rewards

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Attempt:
    """A completion, and what the rewards made of it."""

    completion: Completion
    text: str
    rewards: dict[str, float]
    reward: float


@dataclass(frozen=True, eq=False, kw_only=True)
class Rollout(Row):
    """A prompt and one completion, whose N tokens are the trained ones."""

    advantage: float
    sampling_logprobs: Tensor | None = None
    """[N], if the policy will have moved by the time of the loss."""
    reference_logprobs: Tensor | None = None
    """[N], if there is a KL penalty."""


class GRPO(Objective):
    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self.settings = recipe.grpo
        self.needs = Needs(temperature=recipe.grpo.temperature)
        self.updates = recipe.grpo.iterations
        self._rewards = Rewards(recipe.grpo.rewards)
        self._idle_notice_due = True

    def check(self, data: Prepared) -> None:
        self._rewards.check_all(data)

    def prepare(self, model: nn.Module) -> None:
        disable_dropout(model)

    def start(self, policy: Policy, data: Prepared, once: Once, visited: Sequence[int]) -> None:
        self._stop_ids = Encoder(policy.tokenizer, self.recipe.data.template_options).stop_ids
        self._start = StartingWeights(policy.model) if self.settings.kl else None

    def collect(self, policy: Policy, rows: Sequence[Row], step: int) -> tuple[Sequence[Row], dict[str, Any]]:
        groups = self._attempt(policy, rows, step)
        rollouts = [
            _rollout(row, attempt.completion, advantage)
            for row, group in zip(rows, groups, strict=True)
            if _varies(group)
            for attempt, advantage in zip(group, _advantages(group), strict=True)
            if self.settings.truncated == "keep" or not attempt.completion.truncated
        ]
        if step:
            self._notice_if_idle(groups, rollouts)
        if rollouts and self.updates > 1:
            sampling = policy.logprobs(rollouts)
            rollouts = [replace(r, sampling_logprobs=p) for r, (p,) in zip(rollouts, sampling, strict=True)]
        if rollouts and self._start:
            with self._start.restored():
                reference = policy.logprobs(rollouts)
            rollouts = [replace(r, reference_logprobs=p) for r, (p,) in zip(rollouts, reference, strict=True)]
        return rollouts, _metrics(rows, groups)

    def loss(self, rows: Sequence[Rollout], batch: Batch, scores: Scores) -> dict[str, Tensor]:
        def joined(parts: list[Any]) -> Tensor:
            return torch.cat(parts).to(scores.logprobs.device, non_blocking=True)

        logprobs = scores.logprobs[: batch.target_count]
        advantages = joined([torch.full((row.target_count,), row.advantage) for row in rows])
        sampling = joined([row.sampling_logprobs for row in rows]) if self.updates > 1 else logprobs.detach()
        ratio = (logprobs - sampling).exp()
        plain, clipped = ratio * advantages, ratio.clamp(1 - self.settings.clip, 1 + self.settings.clip) * advantages
        sums = {"loss": -torch.minimum(plain, clipped).sum(), "clipped": (clipped < plain).float().sum()}
        if self.settings.kl:
            gap = joined([row.reference_logprobs for row in rows]) - logprobs
            # Without the ratio the value would be the same, but the gradient that of the KL the other way round.
            sums["kl"] = (ratio * (gap.expm1() - gap)).sum()
            sums["loss"] = sums["loss"] + self.settings.kl * sums["kl"]
        return sums

    def _attempt(self, policy: Policy, rows: Sequence[Row], step: int) -> list[list[Attempt]]:
        """Samples and rewards a group for each row."""
        size = self.settings.group_size
        tasks = [
            (row, int(seed))
            for place, row in enumerate(rows)
            for seed in np.random.SeedSequence([self.recipe.train.seed, step, place, row.index]).generate_state(size)
        ]

        def work(share: Sequence[tuple[Row, int]]) -> list[Attempt]:
            completions = generate(
                model,
                [row.sequences[0].ids.tolist() for row, _ in share],
                seeds=[seed for _, seed in share],
                stop_ids=self._stop_ids,
                max_new_tokens=self.settings.max_new_tokens,
                temperature=self.settings.temperature,
                batch_size=256 if model.device.type == "cuda" else 64,
                cuda_graphs=self.recipe.engine.cuda_graphs is not False,
            )
            attempts = []
            for (row, _), completion in zip(share, completions, strict=True):
                text = completion.text(policy.tokenizer)
                rewards = self._rewards(text, row.fields, row.where)
                attempts.append(Attempt(completion, text, rewards, self._rewards.total(rewards)))
            return attempts

        with policy.generating() as model:
            attempts = policy.spread(work, tasks)
        return [attempts[start : start + size] for start in range(0, len(attempts), size)]

    def _notice_if_idle(self, groups: list[list[Attempt]], rollouts: list[Rollout]) -> None:
        """Says why a run begins with nothing to learn from. Later on, that only means it has learnt the task."""
        if self._idle_notice_due and not rollouts:
            attempts = [attempt for group in groups for attempt in group]
            logger.warning(
                "This step has nothing to learn from: in %d of %d groups all completions got the same reward, and "
                "%d of %d completions were cut off. If this goes on, raise grpo.max_new_tokens or grpo.group_size, "
                "or add a reward for partial success. One completion was %r, with the reward %g.",
                sum(not _varies(group) for group in groups),
                len(groups),
                sum(attempt.completion.truncated for attempt in attempts),
                len(attempts),
                attempts[0].text[:200],
                attempts[0].reward,
            )
        self._idle_notice_due = False


def _varies(group: list[Attempt]) -> bool:
    return len({attempt.reward for attempt in group}) > 1


def _advantages(group: list[Attempt]) -> list[float]:
    rewards = [attempt.reward for attempt in group]
    mean, spread = fmean(rewards), stdev(rewards) + 1e-4
    return [(reward - mean) / spread for reward in rewards]


def _rollout(row: Row, completion: Completion, advantage: float) -> Rollout:
    """From the sampled ids themselves: their text might be tokenized another way."""
    prompt = row.sequences[0].ids
    ids = np.concatenate([prompt, completion.ids]).astype(np.int32)
    sequence = TokenSequence(ids, trained=np.arange(len(ids)) >= len(prompt))
    return Rollout((sequence,), row.file, row.line, row.index, advantage=advantage)


def _metrics(rows: Sequence[Row], groups: list[list[Attempt]]) -> dict[str, Any]:
    attempts = [attempt for group in groups for attempt in group]
    row, shown = next((pair for pair in zip(rows, groups, strict=True) if _varies(pair[1])), (rows[0], groups[0]))
    ranked = sorted(shown, key=lambda attempt: -attempt.reward)
    return {
        "reward": fmean(attempt.reward for attempt in attempts),
        **{f"reward_{name}": fmean(attempt.rewards[name] for attempt in attempts) for name in attempts[0].rewards},
        "completion_tokens": fmean(len(attempt.completion.ids) for attempt in attempts),
        "truncated": fmean(attempt.completion.truncated for attempt in attempts),
        "flat_groups": fmean(not _varies(group) for group in groups),
        "completions": [{"row": row.where, "text": a.text, "reward": a.reward} for a in (ranked[0], ranked[-1])],
    }
