"""A patched model in other people's trainers learns what the stock model does."""

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import DataCollatorForSeq2Seq, Trainer, TrainingArguments
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

import areno
from areno.layers.attention import roles as attention
from tests import tiny

# Short, because TRL's own loss kernel runs a token at a time in Triton's interpreter.
CONVERSATIONS = [row["messages"] for row in tiny.conversations(60) if row["messages"][0]["content"].count(" ") < 3][:12]
WIDTH = 32  # one shape, so one compilation
SETTINGS = {
    "max_steps": 3,
    "per_device_train_batch_size": 2,
    "per_device_eval_batch_size": 4,
    "gradient_accumulation_steps": 2,
    "gradient_checkpointing": False,
    "learning_rate": 3e-3,
    "bf16": False,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": [],
    "disable_tqdm": True,
    "dataloader_pin_memory": False,
}
CHECKPOINTING = {"gradient_checkpointing": True}
REENTRANT = CHECKPOINTING | {"gradient_checkpointing_kwargs": {"use_reentrant": True}}
TRACED = {"torch_compile_backend": "aot_eager", "tf32": False}
# On a CPU, inductor would only add a minute of C++ compilation.
COMPILED = TRACED | ({"torch_compile_backend": "inductor"} if torch.cuda.is_available() else {})


def plain(model, settings):
    tokenizer = tiny.tokenizer()
    rows = []
    for messages in CONVERSATIONS:
        ids = tokenizer.apply_chat_template(messages, return_dict=False)
        rows.append({"input_ids": ids, "labels": [-100] * (len(ids) // 2) + ids[len(ids) // 2 :]})
    collator = DataCollatorForSeq2Seq(tokenizer, pad_to_multiple_of=WIDTH)
    return Trainer(model, TrainingArguments(**settings), collator, train_dataset=rows, eval_dataset=rows[:4])


def sft(model, settings):
    rows = Dataset.from_list([{"prompt": turns[:1], "completion": turns[1:]} for turns in CONVERSATIONS])
    data = {"train_dataset": rows, "eval_dataset": rows.take(4), "processing_class": tiny.tokenizer()}
    return SFTTrainer(model, SFTConfig(**settings, pad_to_multiple_of=WIDTH), **data)


def dpo(model, settings):
    pairs = zip(CONVERSATIONS, reversed(CONVERSATIONS), strict=True)
    rows = Dataset.from_list([{"prompt": own[:1], "chosen": own[1:], "rejected": other[1:]} for own, other in pairs])
    data = {"train_dataset": rows, "eval_dataset": rows.take(4), "processing_class": tiny.tokenizer()}
    reference = None if hasattr(model, "peft_config") else tiny.model()
    return DPOTrainer(model, reference, DPOConfig(**settings, pad_to_multiple_of=WIDTH), **data)


def curves(make, lora, settings, patched):
    torch.manual_seed(0)
    model = tiny.model()
    if lora:
        model = get_peft_model(model, LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM"))
    if patched:
        fused = areno.patch(model)
        assert fused.patched
        assert not fused.skipped
    trainer = make(model, settings)
    torch.backends.cuda.matmul.allow_tf32 = False  # accelerate turns it on for a compiled model, whatever `tf32` says
    trainer.train()
    with torch.compiler.set_stance("force_eager"):
        trainer.evaluate()
    keys = ("loss", "grad_norm", "eval_loss")
    return [line[key] for line in trainer.state.log_history for key in keys if key in line]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("make", "lora", "options"),
    [
        (plain, False, {}),
        (plain, True, CHECKPOINTING),
        (plain, False, REENTRANT),
        (plain, True, {"label_smoothing_factor": 0.1}),
        (plain, True, COMPILED),
        (sft, False, {}),
        (sft, True, CHECKPOINTING),
        (sft, False, {"padding_free": True, "max_length": None}),
        (dpo, False, {}),
        (dpo, True, CHECKPOINTING),
        # TRL's own kernel cannot be traced in the interpreter, and inductor fails to compile it.
        pytest.param(sft, False, TRACED, marks=pytest.mark.gpu),
        pytest.param(dpo, True, TRACED, marks=pytest.mark.gpu),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else None,
)
def test_the_loss_curve_is_the_unpatched_one(tmp_path, monkeypatch, make, lora, options):
    settings = SETTINGS | {"output_dir": tmp_path}
    eager = {key: value for key, value in options.items() if key not in COMPILED}
    expected = curves(make, lora, settings | eager, patched=False)
    assert len(expected) == 7

    def split_and_rope(*arguments, original=attention.split_and_rope):
        ran["traced" if torch.compiler.is_compiling() else "eagerly"] = True
        return original(*arguments)

    ran = {}  # equal curves would also come from a trainer that went around the fused layers, or compiled nothing
    monkeypatch.setattr(attention, "split_and_rope", split_and_rope)
    assert curves(make, lora, settings | options, patched=True) == pytest.approx(expected, rel=2e-4)
    assert ("eagerly" if eager == options else "traced") in ran
