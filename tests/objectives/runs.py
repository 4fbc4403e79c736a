"""Small runs of each method, and stock transformers and TRL to hold them against."""

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests import tiny

# TRL also trains the line break that ChatML puts after an answer's stop token, so this template has none.
TEMPLATE = tiny.CHATML.replace("<|im_end|>\n", "<|im_end|>")
SGD = {"optimizer": "sgd", "schedule": "constant", "max_grad_norm": 0}
TWO_STEPS = SGD | {"steps": 2, "batch_size": 4, "shuffle": False, "lr": 0.05, "micro_batch_tokens": 120}
TWO_STEPS_IN_TRL = {
    "max_steps": 2,
    "per_device_train_batch_size": 4,
    "train_sampling_strategy": "sequential",
    "optim": "sgd",
    "learning_rate": 0.05,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0,
    "bf16": False,
    "use_cpu": not torch.cuda.is_available(),
    "gradient_checkpointing": False,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
}
REWARDS = """
def vowels(completion, row):
    return sum(letter in row["liked"] for letter in completion)

def constant(completion, row):
    return 1

def broken(completion, row):
    return float("nan") if row["number"] == 2 else 0
"""


def pairs(count=8, seed=0):
    others = tiny.conversations(count, seed + 100)
    for row, other in zip(tiny.conversations(count, seed), others, strict=True):
        yield {"prompt": row["messages"][:1], "chosen": row["messages"][1:], "rejected": other["messages"][1:]}


def dpo_recipe(folder, **sections):
    tiny.write_jsonl(folder / "train.jsonl", pairs())
    tiny.write_jsonl(folder / "eval.jsonl", pairs(3, seed=1))
    return tiny.recipe(folder, method="dpo", **sections)


def judgements(count=8, seed=0):
    for number, pair in enumerate(pairs(count, seed)):
        yield {"prompt": pair["prompt"], "completion": pair["chosen"], "label": number % 4 != 1}


def kto_recipe(folder, **sections):
    tiny.write_jsonl(folder / "train.jsonl", judgements())
    tiny.write_jsonl(folder / "eval.jsonl", judgements(3, seed=1))
    return tiny.recipe(folder, method="kto", **sections)


def grpo_recipe(folder, reward="vowels", grpo=None, **sections):
    for name, count in [("train.jsonl", 8), ("eval.jsonl", 2)]:
        prompts = enumerate(tiny.conversations(count, seed=count))
        rows = ({"prompt": row["messages"][0]["content"], "liked": "aeiou", "number": n} for n, row in prompts)
        tiny.write_jsonl(folder / name, rows)
    (folder / "rewards.py").write_text(REWARDS)
    settings = {"rewards": f"{folder / 'rewards.py'}:{reward}", "group_size": 4, "max_new_tokens": 6}
    return tiny.recipe(folder, method="grpo", grpo=settings | (grpo or {}), **sections)


def distill_recipe(folder, distill=None, teacher=None, **sections):
    """The teacher is twice as wide as the student."""
    if not (folder / "teacher").exists():
        tiny.model_folder(folder / "teacher", **{"hidden_size": 64} | (teacher or {}))
    return tiny.recipe(
        folder, method="distill", distill={"teacher": str(folder / "teacher")} | (distill or {}), **sections
    )


def stock_model(folder, adapter=None):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return PeftModel.from_pretrained(model, adapter, is_trainable=True).eval() if adapter else model


def weights(run):
    (file,) = (run / "final").glob("*.safetensors")
    return load_file(file)


def assert_same_weights(actual, expected, start=None):
    """To a thousandth of how far training moved them, where `start` is given; else to float32's noise."""
    assert actual.keys() == expected.keys()
    for name, weight in expected.items():
        scale = 1e-3 * (weight - start[name]).norm() if start else 1e-4 * weight.norm()
        assert (actual[name] - weight).norm() <= scale, name


def assert_same_training(run, trainer, adapter, names):
    """Runs TRL's trainer from the same adapter. `names` has its name for each metric to compare."""
    trainer.train()
    for name, theirs in names.items():
        assert tiny.metrics(run, name) == pytest.approx(
            [line[theirs] for line in trainer.state.log_history[:2]], abs=1e-4
        )
    expected = {name: weight.cpu() for name, weight in get_peft_model_state_dict(trainer.model).items()}
    assert_same_weights(weights(run), expected, load_file(adapter / "adapter_model.safetensors"))


def trained_adapter(folder, targets="all-linear", dropout=0.3):
    """An adapter for `folder/model` that changes what it says, as one from SFT does. It asks for dropout."""
    config = LoraConfig(r=4, target_modules=targets, init_lora_weights=False, lora_dropout=dropout)
    model = get_peft_model(stock_model(tiny.model_folder(folder / "model", chat_template=TEMPLATE)), config)
    model.save_pretrained(folder / "adapter")
    return folder / "adapter"
