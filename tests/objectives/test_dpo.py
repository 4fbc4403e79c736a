import json
import math

import pytest
import torch
from torch.nn.functional import logsigmoid

import areno
from tests import tiny
from tests.cli.shell import areno as shell
from tests.objectives import runs

IN_TRL = {"loss": "loss", "margin": "rewards/margins", "chosen_reward": "rewards/chosen"}


@pytest.mark.parametrize("start", ["new adapter", "trained adapter", "all weights"])
def test_the_reference_is_the_starting_policy(tmp_path, start):
    if start == "trained adapter":
        sections = {"model": {"adapter": str(runs.trained_adapter(tmp_path))}}
    else:
        tiny.model_folder(tmp_path / "model", attention_dropout=0.3)
        sections = {"lora": False} if start == "all weights" else {}
    run = areno.train(runs.dpo_recipe(tmp_path, train={"batch_size": 8, "lr": 2e-3}, **sections))
    assert tiny.metrics(run, "eval_loss")[0] == pytest.approx(math.log(2), abs=1e-5)
    assert tiny.metrics(run, "loss")[0] == pytest.approx(math.log(2), abs=1e-5)
    assert tiny.metrics(run, "loss")[-1] < 0.67
    assert tiny.metrics(run, "margin")[-1] > 0.05
    assert tiny.metrics(run, "accuracy")[-1] >= 7 / 8


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {}),
        ({"loss": "ipo", "beta": 0.5}, {"loss_type": "ipo", "beta": 0.5}),
        ({"sft_weight": 0.5}, {"loss_type": ["sigmoid", "sft"], "loss_weights": [1.0, 0.5]}),
    ],
    ids=["sigmoid", "ipo", "sft"],
)
def test_losses_and_gradients_equal_trls(tmp_path, ours, theirs):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    adapter = runs.trained_adapter(tmp_path)
    run = areno.train(runs.dpo_recipe(tmp_path, model={"adapter": str(adapter)}, train=runs.TWO_STEPS, dpo=ours))

    config = trl.DPOConfig(str(tmp_path / "trl"), **runs.TWO_STEPS_IN_TRL, **theirs)
    trainer = trl.DPOTrainer(
        runs.stock_model(tmp_path / "model", adapter),
        args=config,
        train_dataset=datasets.Dataset.from_list(list(runs.pairs())),
        processing_class=tiny.tokenizer(runs.TEMPLATE),
    )
    runs.assert_same_training(run, trainer, adapter, IN_TRL)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"loss": "simpo"}, {"loss_type": "simpo", "beta": 2.0, "cpo_alpha": 0.0}),
        (
            {"loss": "simpo", "beta": 1.0, "gamma": 0.3, "label_smoothing": 0.1, "sft_weight": 0.5},
            {"loss_type": "simpo", "beta": 1.0, "simpo_gamma": 0.3, "label_smoothing": 0.1, "cpo_alpha": 0.5},
        ),
        ({"loss": "orpo", "beta": 0.7}, {"beta": 0.7}),
    ],
    ids=["simpo", "simpo-with-all-keys", "orpo"],
)
@pytest.mark.filterwarnings("ignore:You are importing from 'trl.experimental'")
def test_losses_without_a_reference_equal_trls(tmp_path, ours, theirs):
    cpo, orpo = pytest.importorskip("trl.experimental.cpo"), pytest.importorskip("trl.experimental.orpo")
    adapter = runs.trained_adapter(tmp_path)
    run = areno.train(runs.dpo_recipe(tmp_path, model={"adapter": str(adapter)}, train=runs.TWO_STEPS, dpo=ours))
    assert not (run / "cache").exists()

    class AnswersOnly(orpo.ORPOTrainer):
        """TRL's ORPO, less the prompt's tokens in its SFT loss."""

        def concatenated_forward(self, model, batch):
            chosen, *others, _ = super().concatenated_forward(model, batch)
            lengths = (batch["chosen_labels"] != -100).sum(1)
            return chosen, *others, -(chosen * lengths).sum() / lengths.sum()

    config, kind = (orpo.ORPOConfig, AnswersOnly) if ours["loss"] == "orpo" else (cpo.CPOConfig, cpo.CPOTrainer)
    trainer = kind(
        runs.stock_model(tmp_path / "model", adapter),
        args=config(str(tmp_path / "trl"), remove_unused_columns=False, **runs.TWO_STEPS_IN_TRL, **theirs),
        train_dataset=pytest.importorskip("datasets").Dataset.from_list(list(runs.pairs())),
        processing_class=tiny.tokenizer(runs.TEMPLATE),
    )
    runs.assert_same_training(run, trainer, adapter, IN_TRL)


@pytest.mark.parametrize("loss", ["sigmoid", "simpo"])
def test_areno_eval_and_training_give_a_pair_the_same_accuracy(tmp_path, loss):
    """The chosen answers are much the longer, so they stay the less likely ones."""
    rows = [{"prompt": word, "chosen": "red " * 8, "rejected": "blue"} for word in tiny.WORDS[:4]]
    file = str(tiny.write_jsonl(tmp_path / "long.jsonl", rows))
    run = areno.train(tiny.recipe(tmp_path, method="dpo", dpo={"loss": loss}, data={"train": file, "eval": file}))
    scores = json.loads(shell("eval", run, "--json", "--answers", "0").out)
    before, after = tiny.metrics(run, "eval_accuracy")
    assert scores["tuned"]["prefers_chosen"] == after == 1
    assert scores["base"]["prefers_chosen"] == (0.5 if loss == "sigmoid" else before)


def test_label_smoothing_is_the_loss_expected_under_flipped_labels(tmp_path):
    run = areno.train(runs.dpo_recipe(tmp_path, dpo={"beta": 0.3, "label_smoothing": 0.2}, data={"packing": False}))
    tokenizer = tiny.tokenizer()

    def logprob(model, prompt, answer):
        start = len(tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_dict=False))
        ids = torch.tensor([tokenizer.apply_chat_template(prompt + answer, return_dict=False)[:-1]])
        return model(ids).logits[0, start - 1 : -1].log_softmax(-1).gather(1, ids[0, start:, None]).sum().item()

    def gaps(model):
        pairs = runs.pairs(3, seed=1)
        return torch.tensor(
            [logprob(model, p["prompt"], p["chosen"]) - logprob(model, p["prompt"], p["rejected"]) for p in pairs]
        )

    tuned, reference = runs.stock_model(tmp_path / "model", run / "final"), runs.stock_model(tmp_path / "model")
    margins = 0.3 * (gaps(tuned) - gaps(reference))
    expected = -(0.8 * logsigmoid(margins) + 0.2 * logsigmoid(-margins)).mean()
    assert margins.abs().max() > 0.1
    assert tiny.metrics(run, "eval_loss")[-1] == pytest.approx(expected.item(), abs=1e-4)
    assert tiny.metrics(run, "eval_accuracy")[-1] == pytest.approx((margins > 0).float().mean().item())
