import math

import pytest
import torch
from peft import get_peft_model_state_dict
from safetensors.torch import load_file
from torch.nn.functional import logsigmoid

import areno
from tests import tiny
from tests.objectives import runs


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
    train = runs.SGD | {"steps": 2, "batch_size": 4, "shuffle": False, "lr": 0.05, "micro_batch_tokens": 120}
    run = areno.train(runs.dpo_recipe(tmp_path, model={"adapter": str(adapter)}, train=train, dpo=ours))

    config = trl.DPOConfig(
        str(tmp_path / "trl"),
        max_steps=2,
        per_device_train_batch_size=4,
        train_sampling_strategy="sequential",
        optim="sgd",
        learning_rate=0.05,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        bf16=False,
        use_cpu=not torch.cuda.is_available(),
        gradient_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        **theirs,
    )
    trainer = trl.DPOTrainer(
        runs.stock_model(tmp_path / "model", adapter),
        args=config,
        train_dataset=datasets.Dataset.from_list(list(runs.pairs())),
        processing_class=tiny.tokenizer(runs.TEMPLATE),
    )
    trainer.train()

    history = trainer.state.log_history[:2]
    for name, their_name in [("loss", "loss"), ("margin", "rewards/margins"), ("chosen_reward", "rewards/chosen")]:
        assert tiny.metrics(run, name) == pytest.approx([line[their_name] for line in history], abs=1e-4)
    expected = {name: weight.cpu() for name, weight in get_peft_model_state_dict(trainer.model).items()}
    runs.assert_same_weights(runs.weights(run), expected, load_file(adapter / "adapter_model.safetensors"))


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
