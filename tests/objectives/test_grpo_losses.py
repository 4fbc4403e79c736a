"""Each `grpo.loss` against TRL's, on the same log-probabilities."""

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from areno.data import TokenSequence
from areno.data.batch import collate
from areno.engine import Scores
from areno.objectives.grpo import GRPO, Rollout, weighted
from areno.recipe import load_recipe
from tests import tiny

LENGTHS, ADVANTAGES = [3, 9, 1, 6], [1.2, -0.7, 0.4, -0.9]
OURS = {"max_new_tokens": 12, "iterations": 2, "clip": 0.1, "clip_high": 0.28, "kl": 0.3, "importance_cap": 1.2}
THEIRS = {"max_completion_length": 12, "epsilon": 0.1, "epsilon_high": 0.28, "beta": 0.3}
IN_TRL = {
    "dapo": {"loss_type": "dapo"},
    "grpo": {"loss_type": "grpo"},
    "dr_grpo": {"loss_type": "dr_grpo"},
    "gspo": {"loss_type": "grpo", "importance_sampling_level": "sequence"},
    "cispo": {"loss_type": "cispo", "epsilon_high": 1.28},
}


def trl_loss(folder, options, now, old, sampler, reference):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    config = trl.GRPOConfig(str(folder), bf16=False, use_cpu=True, report_to="none", **THEIRS | options)
    trainer = trl.GRPOTrainer(
        str(tiny.model_folder(folder / "model")),
        reward_funcs=lambda completions, **columns: [0.0] * len(completions),
        args=config,
        train_dataset=datasets.Dataset.from_list([{"prompt": "a"}]),
    )

    def padded(values):
        return pad_sequence(values.split(LENGTHS), batch_first=True)

    trainer.model.eval()  # or it divides by the micro-batches of a step
    trainer.use_vllm = True  # only then does TRL weigh by the gap
    trainer._get_per_token_logps_and_entropies = lambda *args, **kwargs: (padded(now), padded(now.detach()), None)
    mask = padded(torch.ones(sum(LENGTHS), dtype=torch.long))
    inputs = dict.fromkeys(["prompt_ids", "prompt_mask", "completion_ids", "completion_mask"], mask) | {
        "advantages": torch.tensor(ADVANTAGES),
        "old_per_token_logps": padded(old),
        "ref_per_token_logps": padded(reference),
        "importance_sampling_ratio": padded((old - sampler).exp().clamp(max=1.2)),
        "num_items_in_batch": mask.sum(),
    }
    return trainer.compute_loss(trainer.model, inputs)


@pytest.mark.parametrize("name", IN_TRL)
def test_the_loss_and_its_gradient_equal_trls(tmp_path, name):
    now, old, sampler, reference = -2 + 0.4 * torch.randn(4, sum(LENGTHS))
    now = now.clone().requires_grad_()
    assert (old - sampler).exp().max() > 1.2
    expected = trl_loss(tmp_path, IN_TRL[name], now, old, sampler, reference)

    settings = OURS | {"loss": name, "rewards": "valid_json"}
    objective = GRPO(load_recipe({"model": "any", "data": "any", "method": "grpo", "grpo": settings}))
    known = {"old_logprobs": old, "sampler_logprobs": sampler, "reference_logprobs": reference}
    rollouts = [
        Rollout(
            (TokenSequence(np.zeros(2 + length, dtype=np.int32), np.arange(2 + length) >= 2),),
            advantage=ADVANTAGES[number],
            **{key: values.split(LENGTHS)[number] for key, values in known.items()},
        )
        for number, length in enumerate(LENGTHS)
    ]
    rollouts = weighted(rollouts, objective.settings)

    def micro_batch(rows, logprobs):
        logprobs = torch.nn.functional.pad(logprobs, (0, 16 - len(logprobs)))  # as for a CUDA graph
        return objective.loss(rows, collate(rows, target_count=16), Scores(logprobs, torch.zeros(16)))

    sums = [micro_batch(rollouts[:1], now[:3]), micro_batch(rollouts[1:], now[3:])]
    means = {key: (sums[0][key] + sums[1][key]) / objective.count(rollouts) for key in sums[0]}
    torch.testing.assert_close(means["loss"], expected)
    torch.testing.assert_close(torch.autograd.grad(means["loss"], now), torch.autograd.grad(expected, now))
    torch.testing.assert_close(means["sampler_gap"], (old - sampler).abs().mean())
    assert 0 < means["clipped"] < 1
