"""Direct preference optimisation (Rafailov et al., 2023), and its squared-loss form IPO (Azar et al., 2023).

With r(y) = log policy(y) - log reference(y), summed over an answer's tokens, a pair's loss is

    sigmoid:  -(1 - e) log sigmoid(m) - e log sigmoid(-m),   m = beta (r(chosen) - r(rejected)),  e = label_smoothing
    ipo:      (r(chosen) / |chosen| - r(rejected) / |rejected| - 1 / (2 beta)) ** 2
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
from areno.engine import Scores
from areno.objectives.objective import Objective, Once, Policy
from areno.objectives.reference import disable_dropout

logger = logging.getLogger(__name__)

_PAIRS_AT_ONCE = 512


@dataclass(frozen=True, eq=False, kw_only=True)
class Pair(Row):
    reference: Sequence[float]
    """The starting policy's log-probabilities of the chosen and the rejected answer."""
    sft_scale: float
    """The step's pairs per chosen token: turns a mean over pairs into one over those tokens."""


class DPO(Objective):
    def prepare(self, model: nn.Module) -> None:
        disable_dropout(model)

    def start(self, policy: Policy, data: Prepared, once: Once, visited: Sequence[int]) -> None:
        self._reference: dict[bytes, list[float]] = {}
        self._score_reference(policy, once, "train", data.train, visited)
        if data.eval is not None:
            self._score_reference(policy, once, "eval", data.eval, range(len(data.eval)))

    def collect(self, policy: Policy, rows: Sequence[Row], step: int) -> tuple[Sequence[Row], dict[str, Any]]:
        sft_scale = len(rows) / sum(row.side_target_counts[0] for row in rows)
        return [
            Pair(**vars(row), reference=self._reference[_fingerprint(row)], sft_scale=sft_scale) for row in rows
        ], {}

    def count(self, rows: Sequence[Row]) -> int:
        return len(rows)

    def loss(self, rows: Sequence[Pair], batch: Batch, scores: Scores) -> dict[str, Tensor]:
        settings, logprobs = self.recipe.dpo, scores.logprobs
        # An answer's log-probability is in the hundreds, and what counts is a small difference of four of them.
        dtype = torch.float32 if logprobs.is_mps else torch.float64
        known = [[pair.reference, pair.side_target_counts] for pair in rows]
        reference, lengths = torch.tensor(known, dtype=dtype).to(logprobs.device, non_blocking=True).unbind(1)
        answers = batch.sum_by_side(logprobs, dtype).view(-1, 2)  # [pairs, (chosen, rejected)]

        log_ratios = answers - reference
        chosen, rejected = (settings.beta * log_ratios).unbind(1)
        margins = chosen - rejected
        if settings.loss == "ipo":
            per_token = log_ratios / lengths
            losses = (per_token[:, 0] - per_token[:, 1] - 1 / (2 * settings.beta)) ** 2
        else:
            losses = -torch.lerp(logsigmoid(margins), logsigmoid(-margins), settings.label_smoothing)
        if settings.sft_weight:
            losses = losses - settings.sft_weight * rows[0].sft_scale * answers[:, 0]

        terms = {
            "loss": losses,
            "margin": margins,
            "accuracy": (margins.sign() + 1) / 2,  # a tie counts half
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


def _fingerprint(row: Row) -> bytes:
    """Tells pairs apart by content, since an index does not say which data set it counts in."""
    digest = hashlib.blake2b(digest_size=16)
    for sequence in row.sequences:
        digest.update(f"{sequence.side} {len(sequence)} ".encode())
        digest.update(sequence.ids.tobytes() + sequence.trained.tobytes())
    return digest.digest()
