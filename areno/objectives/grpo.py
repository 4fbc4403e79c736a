"""Group relative policy optimisation (Shao et al., 2024), and the losses that have come from it.

A completion's advantage A is its reward, standardised within the group sampled for its prompt. With r = policy / policy
at the time of sampling and d = log reference - log policy, each of its tokens adds

    -w min(r A, clip(r, 1 - clip, 1 + clip_high) A) + kl r (exp(d) - d - 1)

The sampler has other kernels than the trainer, so w = min(trainer / sampler, importance_cap) corrects for their gap.

    dapo      the mean over the step's tokens (Yu et al., 2025)
    grpo      the mean over each completion's tokens, and then over completions
    dr_grpo   the sum over a completion's tokens / max_new_tokens, and then the mean over completions (Liu et al., 2025)
    gspo      as grpo, and r is the geometric mean over the completion (Zheng et al., 2025)
    cispo     as dapo, with -w min(r, 1 + clip_high) A log policy, and no gradient through r (MiniMax, 2025)
"""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from statistics import fmean, stdev
from typing import Any

import torch
from torch import Tensor, nn

from areno.data import Prepared, Row
from areno.data.batch import Batch
from areno.engine import Needs, Scores
from areno.inference.generation import Sampler
from areno.objectives.objective import Objective, Once, Policy
from areno.objectives.reference import StartingWeights, disable_dropout
from areno.objectives.sampling import sampler, seeds
from areno.recipe import Recipe, method_of
from areno.recipe.schema import Grpo
from areno.rl.episodes import Episode
from areno.rl.functions import Step
from areno.rl.rewards import Earned, Rewards
from areno.rl.tool_use import player_for

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Attempt:
    """An episode, and what the rewards made of it."""

    episode: Episode
    earned: Earned
    logged: dict[str, float]
    """What the reward functions logged in the call that scored it."""
    columns: dict[str, str]
    """What they noted of this very episode."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Rollout(Row):
    """A prompt and what followed it. The N tokens that the model sampled are the trained ones."""

    advantage: float
    sampler_logprobs: Tensor
    """[N], as the sampler gave them."""
    weight: float = 1.0
    """Turns the mean over the step's tokens into the mean that the loss asks for."""
    old_logprobs: Tensor | None = None
    """[N]: the trainer's at the time of sampling, if the policy will have moved by the time of the loss."""
    reference_logprobs: Tensor | None = None
    """[N], if there is a KL penalty."""


class GRPO(Objective):
    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self.settings = recipe.grpo
        self.needs = Needs(entropy="detached", temperature=recipe.grpo.temperature, float32_logits=True)
        self.updates = recipe.grpo.iterations
        self._idle_notice_due = True

    def check(self, data: Prepared) -> None:
        self._player = player_for(method_of(self.recipe), data.encoder)
        self._steps = self.recipe.train.total_steps(len(data.train))
        self._rewards = Rewards(self.settings.rewards, self._player)
        self._rewards.check(data.train, data.eval or ())

    def review(self, data: Prepared) -> Iterable[str]:
        if environment := self._player.environment:
            (episode,) = self._player.begin([data.train[0]], [0])
            names = ", ".join(tool["function"]["name"] for tool in environment.tools)
            yield f"{environment.name} has the tools {names}"
            yield f"with them, the first prompt has {len(episode.prompt_ids):,} tokens:"
            yield from data.encoder.tokenizer.decode(episode.prompt_ids).splitlines()
        yield from self._rewards.review(data.train)

    def prepare(self, model: nn.Module) -> None:
        disable_dropout(model)

    def start(self, policy: Policy, data: Prepared, once: Once, visited: Sequence[int]) -> None:
        self._start = StartingWeights(policy.model) if self.settings.kl else None
        self._sampler = sampler(policy.model, self.recipe)

    def collect(self, policy: Policy, rows: Sequence[Row], step: int) -> tuple[Sequence[Row], dict[str, Any]]:
        groups = self._attempt(policy, rows, step)
        rollouts = [
            _rollout(episode, advantage)
            for group in filter(_varies, groups)
            for episode, advantage in _advantages(group, self.settings.scale_rewards)
            if self.settings.truncated == "keep" or not episode.truncated
        ]
        if step:
            self._notice_if_idle(groups, rollouts)
        rollouts = weighted(rollouts, self.settings)
        if rollouts and self.updates > 1:
            old = policy.logprobs(rollouts)
            rollouts = [replace(r, old_logprobs=p) for r, (p,) in zip(rollouts, old, strict=True)]
        if rollouts and self._start:
            with self._start.restored():
                reference = policy.logprobs(rollouts)
            rollouts = [replace(r, reference_logprobs=p) for r, (p,) in zip(rollouts, reference, strict=True)]
        return rollouts, _metrics(groups)

    def loss(self, rows: Sequence[Rollout], batch: Batch, scores: Scores) -> dict[str, Tensor]:
        def joined(parts: list[Any]) -> Tensor:
            return torch.cat(parts).to(scores.logprobs.device, non_blocking=True)

        def repeated(values: list[float]) -> Tensor:
            return joined([torch.full((row.target_count,), value) for row, value in zip(rows, values, strict=True)])

        settings, logprobs = self.settings, scores.logprobs[: batch.target_count]
        old = joined([row.old_logprobs for row in rows]) if self.updates > 1 else logprobs.detach()
        log_ratio = logprobs - old
        if settings.loss == "gspo":
            parts = log_ratio.split([row.target_count for row in rows])
            log_ratio = torch.cat([part.mean().expand_as(part) for part in parts])
        ratio, advantages = log_ratio.exp(), repeated([row.advantage for row in rows])

        low, high = 1 - settings.clip, 1 + (settings.clip_high or settings.clip)
        if settings.loss == "cispo":
            losses, clipped = -ratio.detach().clamp(max=high) * advantages * logprobs, ratio > high
        else:
            plain, bounded = ratio * advantages, ratio.clamp(low, high) * advantages
            losses, clipped = -torch.minimum(plain, bounded), bounded < plain

        gap = old - joined([row.sampler_logprobs for row in rows])
        if settings.importance_cap:
            losses = losses * gap.exp().clamp(max=settings.importance_cap)
        terms: dict[str, Any] = {"clipped": clipped.float(), "entropy": scores.entropy, "sampler_gap": gap.abs()}
        if settings.kl:
            drift = joined([row.reference_logprobs for row in rows]) - logprobs
            # Without the ratio the value would be the same, but the gradient that of the KL the other way round.
            terms["kl"] = ratio * (drift.expm1() - drift)
            losses = losses + settings.kl * terms["kl"]
        terms = {"loss": losses * repeated([row.weight for row in rows]), **terms}
        return {name: values.sum() for name, values in terms.items()}

    def samples(self, model: Any, tokenizer: Any, data: Prepared, *, in_step: bool) -> list[dict[str, Any]]:
        """With an environment, whole greedy episodes."""
        if not self._player.environment:
            return super().samples(model, tokenizer, data, in_step=in_step)
        if in_step:  # the devices of a sharded model must make the same passes, and a tool may answer each otherwise
            return []
        rows = list(islice(data.eval or data.train, self.recipe.train.samples))
        with Sampler(model, cuda_graphs=False).sampling() as complete:
            episodes = self._player.play(rows, [row.index for row in rows], complete, self.settings.max_new_tokens)
        return [
            {"prompt": own.prompt[-1]["content"], "reference": own.row.fields.get("answer"), "answer": own.transcript}
            for own in episodes
        ]

    def _attempt(self, policy: Policy, rows: Sequence[Row], step: int) -> list[list[Attempt]]:
        """Samples and rewards a group for each row. A group stays in one process, for rewards that rank it."""
        settings, size = self.settings, self.settings.group_size

        def work(share: Sequence[tuple[int, Row]]) -> list[list[Attempt]]:
            repeated = [row for _, row in share for _ in range(size)]
            with self._sampler.sampling(temperature=settings.temperature, top_p=settings.top_p) as complete:
                episodes = self._player.play(
                    repeated, seeds(self.recipe, step, share, size), complete, settings.max_new_tokens
                )
            attempts = self._reward(episodes, step)
            return [attempts[start : start + size] for start in range(0, len(attempts), size)]

        with policy.generating():
            return policy.spread(work, list(enumerate(rows)))

    def _reward(self, episodes: list[Episode], step: int) -> list[Attempt]:
        notes = Step(max(step - 1, 0), self._steps)
        earnings, logged = self._rewards(episodes, notes), _means({name: value} for name, value in notes.metrics)
        return [
            Attempt(episode, earned, logged, {name: str(own[at]) for name, own in notes.columns.items() if own[at:]})
            for at, (episode, earned) in enumerate(zip(episodes, earnings, strict=True))
        ]

    def _notice_if_idle(self, groups: list[list[Attempt]], rollouts: list[Rollout]) -> None:
        """Says why a run begins with nothing to learn from. Later on, that only means it has learnt the task."""
        if self._idle_notice_due and not rollouts:
            attempts = [attempt for group in groups for attempt in group]
            logger.warning(
                "This step has nothing to learn from: in %d of %d groups all completions got the same reward, and "
                "%d of %d completions were cut off. If this goes on, raise grpo.max_new_tokens or grpo.group_size, "
                "or add a reward for partial success. One completion was %r, with the reward %s.",
                sum(not _varies(group) for group in groups),
                len(groups),
                sum(attempt.episode.truncated for attempt in attempts),
                len(attempts),
                attempts[0].episode.text[:200],
                attempts[0].earned.total,
            )
        self._idle_notice_due = False


def weighted(rollouts: Sequence[Rollout], settings: Grpo) -> list[Rollout]:
    """A step's rollouts, each with its `weight`. The count stays that of tokens, which the metrics are means over."""
    if not rollouts or settings.loss in ("dapo", "cispo"):
        return list(rollouts)
    mean_length = fmean(rollout.target_count for rollout in rollouts)
    constant = settings.max_new_tokens if settings.loss == "dr_grpo" else None
    return [replace(rollout, weight=mean_length / (constant or rollout.target_count)) for rollout in rollouts]


def _scored(group: list[Attempt]) -> list[tuple[Attempt, float]]:
    """An attempt without a reward is no part of its group."""
    return [(attempt, attempt.earned.total) for attempt in group if attempt.earned.total is not None]


def _varies(group: list[Attempt]) -> bool:
    return len({reward for _, reward in _scored(group)}) > 1


def _advantages(group: list[Attempt], scaled: bool) -> list[tuple[Episode, float]]:
    rewards = [reward for _, reward in _scored(group)]
    mean, spread = fmean(rewards), stdev(rewards) + 1e-4 if scaled else 1
    return [(attempt.episode, (reward - mean) / spread) for attempt, reward in _scored(group)]


def _rollout(episode: Episode, advantage: float) -> Rollout:
    row, logprobs = episode.row, torch.tensor(episode.logprobs)
    return Rollout((episode.sequence,), row.file, row.line, row.index, advantage=advantage, sampler_logprobs=logprobs)


def _metrics(groups: list[list[Attempt]]) -> dict[str, Any]:
    def of(attempt: Attempt) -> dict[str, float]:
        episode, earned = attempt.episode, attempt.earned
        return {
            **({} if earned.total is None else {"reward": earned.total}),
            **{f"reward_{name}": value for name, value in earned.values.items()},
            **{f"logged_{name}": value for name, value in attempt.logged.items()},
            "completion_tokens": sum(episode.sampled),
            "truncated": episode.truncated,
            "unscored": earned.total is None,
            **episode.counts,
        }

    shown = next(filter(_varies, groups), groups[0])
    ranked = [attempt for attempt, _ in sorted(_scored(shown), key=lambda pair: -pair[1])] or shown
    return _means(of(attempt) for group in groups for attempt in group) | {
        "flat_groups": fmean(not _varies(group) for group in groups),
        "completions": [
            own.columns | {"row": own.episode.row.where, "text": _logged(own.episode), "reward": own.earned.total}
            for own in (ranked[0], ranked[-1])
        ],
    }


def _logged(episode: Episode) -> str:
    return episode.transcript if episode.counts else episode.text


def _means(records: Iterable[dict[str, float]]) -> dict[str, float]:
    """Of each name, over the records that have it."""
    values: dict[str, list[float]] = {}
    for record in records:
        for name, value in record.items():
            values.setdefault(name, []).append(value)
    return {name: fmean(own) for name, own in values.items()}
