"""Direct preference optimisation (Rafailov et al., 2023), and the other losses on a chosen and a rejected answer.

With r(y) = log policy(y) - log reference(y), summed over an answer's tokens, a(y) the policy's mean log-probability of
them, and e = label_smoothing, a pair's loss is

    sigmoid:  -(1 - e) log sigmoid(m) - e log sigmoid(-m),   m = beta (r(chosen) - r(rejected))
    ipo:      (r(chosen) / |chosen| - r(rejected) / |rejected| - 1 / (2 beta)) ** 2              (Azar et al., 2023)
    simpo:    as sigmoid, with m = beta (a(chosen) - a(rejected)) - gamma                        (Meng et al., 2024)
    orpo:     -beta log sigmoid(logit exp a(chosen) - logit exp a(rejected)), beside an SFT loss (Hong et al., 2024)
"""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from areno.data import Dataset, Prepared, Row
from areno.data.batch import Batch
from areno.data.images.image import digests
from areno.engine import Scores
from areno.objectives.objective import Objective, Once, Policy
from areno.objectives.reference import disable_dropout, sum_dtype
from areno.recipe.schema import Dpo

logger = logging.getLogger(__name__)

_PAIRS_AT_ONCE = 512


@dataclass(frozen=True, eq=False, kw_only=True)
class Pair(Row):
    reference: Sequence[float]
    """The starting policy's log-probabilities of the chosen and the rejected answer, if the loss needs them."""
    sft_scale: float
    """The step's pairs per chosen token: turns a mean over pairs into one over those tokens."""


class DPO(Objective):
    def prepare(self, model: nn.Module) -> None:
        disable_dropout(model)

    def start(self, policy: Policy, data: Prepared, once: Once, visited: Sequence[int]) -> None:
        self._reference: dict[bytes, list[float]] = {}
        if not self.recipe.dpo.has_reference:
            return
        self._score_reference(policy, once, "train", data.train, visited)
        if data.eval is not None:
            self._score_reference(policy, once, "eval", data.eval, range(len(data.eval)))

    def collect(self, policy: Policy, rows: Sequence[Row], step: int) -> tuple[Sequence[Row], dict[str, Any]]:
        sft_scale = len(rows) / sum(row.side_target_counts[0] for row in rows)
        has_reference = self.recipe.dpo.has_reference
        references = [self._reference[_fingerprint(row)] if has_reference else (0.0, 0.0) for row in rows]
        return [
            Pair(**vars(row), reference=own, sft_scale=sft_scale) for row, own in zip(rows, references, strict=True)
        ], {}

    def count(self, rows: Sequence[Row]) -> int:
        return len(rows)

    def loss(self, rows: Sequence[Pair], batch: Batch, scores: Scores) -> dict[str, Tensor]:
        settings, logprobs, dtype = self.recipe.dpo, scores.logprobs, sum_dtype(scores.logprobs)
        known = [[pair.reference, pair.side_target_counts] for pair in rows]
        reference, lengths = torch.tensor(known, dtype=dtype).to(logprobs.device, non_blocking=True).unbind(1)
        answers = batch.sum_by_side(logprobs, dtype).view(-1, 2)  # [pairs, (chosen, rejected)]

        earned = rewards(settings, answers, reference, lengths)
        chosen, rejected = earned.unbind(1)
        margins = chosen - rejected
        if settings.loss == "ipo":
            per_token = (answers - reference) / lengths
            losses = (per_token[:, 0] - per_token[:, 1] - 1 / (2 * settings.beta)) ** 2
        elif settings.loss == "orpo":
            odds = _log_odds(answers / lengths)
            losses = -settings.beta * logsigmoid(odds[:, 0] - odds[:, 1])
        else:
            surplus = margins - settings.gamma if settings.loss == "simpo" else margins
            losses = -torch.lerp(logsigmoid(surplus), logsigmoid(-surplus), settings.label_smoothing)
        if settings.sft_weight:
            losses = losses - settings.sft_weight * rows[0].sft_scale * answers[:, 0]

        terms = {
            "loss": losses,
            "margin": margins,
            "accuracy": accuracy(earned),
            "chosen_reward": chosen,
            "rejected_reward": rejected,
        }
        return {name: values.sum().float() for name, values in terms.items()}

    def _score_reference(self, policy: Policy, once: Once, name: str, data: Dataset, indices: Sequence[int]) -> None:
        def compute() -> Tensor:
            logger.info("Scoring %d %s pairs with the starting policy.", len(indices), name)
            sums = [
                [float(answer.sum(dtype=torch.float64)) for answer in pair]
                for start in range(0, len(indices), _PAIRS_AT_ONCE)
                for pair in policy.logprobs([data[index] for index in indices[start : start + _PAIRS_AT_ONCE]])
            ]
            return torch.tensor(sums, dtype=torch.float64)

        pairs = [_fingerprint(data[index]) for index in indices]
        content = hashlib.blake2b(b"".join(pairs), digest_size=8).hexdigest()  # stored scores fit only those tokens
        self._reference.update(zip(pairs, once(f"reference-{name}-{content}", compute).tolist(), strict=True))


def rewards(settings: Dpo, answers: Tensor, reference: Tensor, lengths: Tensor) -> Tensor:
    """How much the loss takes the policy to like each answer, from its summed log-probability. All are [pairs, 2]."""
    return settings.beta * (answers - reference if settings.has_reference else answers / lengths)


def accuracy(rewards: Tensor) -> Tensor:
    """[pairs]: 1 where the chosen answer has the higher reward, and a half for a tie. `areno eval` uses this too."""
    return ((rewards[:, 0] - rewards[:, 1]).sign() + 1) / 2


def _log_odds(logprobs: Tensor) -> Tensor:
    """An answer that has been learnt by heart can have the probability 1 in float32."""
    return logprobs - (-logprobs.clamp(max=-1e-8).expm1()).log()


def _fingerprint(row: Row) -> bytes:
    """Tells pairs apart by content, since an index does not say which data set it counts in."""
    digest = hashlib.blake2b(digest_size=16)
    for sequence in row.sequences:
        digest.update(f"{sequence.side} {len(sequence)} ".encode())
        digest.update(sequence.ids.tobytes() + sequence.trained.tobytes() + digests(sequence.images))
    return digest.digest()
