"""A tiny model folder, a small data set and a recipe that trains in a second. All are made offline."""

import functools
import json
import random
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

VOCABULARY = 320
CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
WORDS = "red green blue stone river cloud apple tiger piano window garden silver".split()  # noqa: SIM905


def conversations(count=24, seed=0):
    """Rows of uneven length in which the assistant repeats the user's words backwards."""
    rng = random.Random(seed)
    for _ in range(count):
        words = rng.choices(WORDS, k=rng.randint(1, 12))
        yield {
            "messages": [
                {"role": "user", "content": " ".join(words)},
                {"role": "assistant", "content": " ".join(reversed(words))},
            ]
        }


def write_jsonl(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return Path(path)


@functools.cache
def _byte_pairs():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([" ".join(["user", "assistant", *WORDS])], trainer)
    return backend.to_str()


def tokenizer(chat_template=CHATML):
    """A byte-level tokenizer, so that any text encodes. Its ids 0, 1 and 2 are pad, start of turn and end of turn."""
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_byte_pairs()),
        pad_token="<|endoftext|>",
        bos_token="<|im_start|>",
        eos_token="<|im_end|>",
        chat_template=chat_template,
    )


def model(model_type="llama", **overrides):
    """Two layers of width 32, with weights large enough that every layer moves the loss. The same on every call."""
    settings = {
        "vocab_size": VOCABULARY,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "max_position_embeddings": 2048,
        "initializer_range": 0.1,
    }
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings | overrides))


def model_folder(path, model_type="llama", chat_template=CHATML, **overrides):
    model(model_type, **overrides).save_pretrained(path)
    tokenizer(chat_template).save_pretrained(path)
    return Path(path)


def recipe(folder, **sections):
    """A recipe, as a mapping, whose model, data and run all lie under `folder`.

    A section that is a mapping adds to the one here, and anything else replaces it:
    `recipe(tmp_path, lora=False, train={"steps": 2})`. The model is made unless `folder/model` exists.
    """
    folder = Path(folder)
    if not (folder / "model").exists():
        model_folder(folder / "model")

    for name, count, seed in [("train.jsonl", 24, 0), ("eval.jsonl", 6, 1)]:
        if not (folder / name).exists():
            write_jsonl(folder / name, conversations(count, seed))
    settings = {
        "model": {"name": str(folder / "model"), "dtype": "float32"},
        "data": {"train": str(folder / "train.jsonl"), "eval": str(folder / "eval.jsonl")},
        "lora": {"rank": 4, "alpha": 8},
        "train": {"steps": 4, "batch_size": 4, "lr": 1e-2, "warmup": 0, "samples": 0},
        "output": str(folder / "run"),
    }
    for key, value in sections.items():
        settings[key] = settings.get(key, {}) | value if isinstance(value, dict) else value
    return settings


def metrics(run, key="loss"):
    """The values of `key` in a run's metrics.jsonl, in order."""
    lines = map(json.loads, (Path(run) / "metrics.jsonl").read_text().splitlines())
    return [line[key] for line in lines if key in line]
