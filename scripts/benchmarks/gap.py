"""How far the sampler's log-probabilities are from the trainer's, in GRPO on a checkpoint's real weights."""

from statistics import stdev
from typing import Any

import numpy as np

from benchmarks.cases import Figures
from benchmarks.models import TOKENIZER, Setup, train_areno
from benchmarks.trainers import asked, read

GROUP = 2


def gap(contender: str, dtype: str, steps: int, new_tokens: int, **options: Any) -> Figures:
    """The mean `sampler_gap` of the steps, and its standard error. The adapters move, so they take part.

    The reward is a completion's place in its group, so that every completion is trained on. Nothing here is timed.
    """
    setup, records = Setup.of(contender, {"checkpoint": TOKENIZER} | options), []
    rows = [{"prompt": asked(row)} for row in read("gsm8k-train.jsonl")[: steps * setup.rows]]

    def place(completions: list[Any], **_: Any) -> list[float]:
        return [index % GROUP for index in range(len(completions))]

    changes = {"method": "grpo", "model.dtype": dtype, "data.eval": 0, "train.steps": steps}
    changes |= {"grpo.group_size": GROUP, "grpo.max_new_tokens": new_tokens}
    train_areno(contender, setup, changes, records.append, train_data=rows, rewards=[place])
    gaps = [record["sampler_gap"] for record in records]
    tokens = [record["completion_tokens"] * setup.rows * GROUP for record in records]
    mean, error = np.average(gaps, weights=tokens), stdev(gaps) / steps**0.5
    return {"Gap": f"{mean:.3g}", "Standard error": f"{error:.1g}", "Tokens": f"{sum(tokens):,.0f}"}
