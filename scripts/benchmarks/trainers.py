"""Real data, with each contender in its own trainer. The rows come in the file's order, so all get the same ones."""

import json
import os
import resource
import statistics
import time
from collections.abc import Callable, Iterable
from importlib.metadata import version
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import torch
from packaging.version import Version
from transformers import TrainerCallback

from benchmarks import bench
from benchmarks.cases import Figures
from benchmarks.models import RECIPES, TOKENIZER, Setup, peer_model, tokenizer, train_areno

PAIRS, PAIR_LENGTH = 64, 1024
GROUP = 8
WINDOWS = 4


def data_file(name: str) -> Path:
    path = Path(os.environ.get("BENCHMARK_DATA", "."), name)
    if not path.is_file():
        raise FileNotFoundError(f"there is no {path}. Set BENCHMARK_DATA to its folder")
    return path


def read(name: str) -> list[dict[str, Any]]:
    with data_file(name).open(encoding="utf-8") as file:
        if bench.tiny:
            return [json.loads(line, object_hook=_shortened) for line in islice(file, 40)]
        return list(map(json.loads, file))


def _shortened(row: dict[str, Any]) -> dict[str, Any]:
    return {key: value[:16] if isinstance(value, str) else value for key, value in row.items()}


def asked(row: dict[str, str]) -> list[dict[str, str]]:
    return [{"role": "user", "content": row["question"]}]


def sft(contender: str, **options: Any) -> Figures:
    setup, rows = Setup.of(contender, options), read("gsm8k-train.jsonl")
    if contender in RECIPES:
        changes = {"data.eval": 0, "train.steps": len(rows) // setup.rows}
        return setup.measure(lambda tick: train_areno(contender, setup, changes, tick, train_data=rows))

    def as_text(row: dict[str, str]) -> dict[str, str]:
        prompt = tokenizer().apply_chat_template(asked(row), add_generation_prompt=True, tokenize=False)
        return {"prompt": prompt, "completion": row["answer"] + tokenizer().eos_token}

    if not bench.ON_GPU and not bench.tiny and Version(version("trl")) >= Version("1.15"):
        bench.notes.append("not measured: from 1.15 on, its loss needs a GPU")
        return {}
    if contender == "trl" and bench.ON_GPU:
        bench.notes.append("not at its best: it pads, as its padding-free batches need FlashAttention")
    return setup.measure(lambda tick: train_trl("SFT", setup, on_text(contender, setup, map(as_text, rows)), tick))


def dpo(contender: str, **options: Any) -> Figures:
    """Both trainers score the reference before their first step."""

    def fits(row: dict[str, Any]) -> bool:
        sides = [row["prompt"] + row[side] for side in ("chosen", "rejected")]
        return max(map(len, tokenizer().apply_chat_template(sides, return_dict=False))) <= PAIR_LENGTH

    setup, rows = Setup.of(contender, options), list(filter(fits, read("oasst-preference.jsonl")))[:PAIRS]
    if contender in RECIPES:
        changes = {"method": "dpo", "data.eval": 0}
        return setup.measure(lambda tick: train_areno(contender, setup, changes, tick, train_data=rows))
    given = on_text(contender, setup, rows)
    return setup.measure(lambda tick: train_trl("DPO", setup, given, tick, precompute_ref_log_probs=True))


def grpo(contender: str, new_tokens: int, **options: Any) -> Figures:
    """The reward is the completion's length, which varies in every group, so that all completions are trained on."""
    setup, rows = Setup.of(contender, options), [{"prompt": asked(row)} for row in read("gsm8k-train.jsonl")[:64]]

    def length(completion: str, row: Any) -> float:
        return len(completion)

    def lengths(completions: list[Any], **_: Any) -> list[float]:
        return [len(completion[0]["content"]) for completion in completions]

    if contender in RECIPES:
        changes = {"method": "grpo", "data.eval": 0, "grpo.group_size": GROUP, "grpo.max_new_tokens": new_tokens}
        given = {"train_data": rows, "rewards": [length]}
        return setup.measure(lambda tick: train_areno(contender, setup, changes, tick, **given))
    bench.notes.append("not at its best: it samples with transformers, not vLLM")
    torch.backends.cuda.enable_cudnn_sdp(False)  # it would compile for every length of the growing cache
    sampling = {"num_generations": GROUP, "max_completion_length": new_tokens, "shuffle_dataset": False}
    sampling["per_device_train_batch_size"] = setup.rows * GROUP
    given = on_text(contender, setup, rows) | {"reward_funcs": lengths}
    return setup.measure(lambda tick: train_trl("GRPO", setup, given, tick, **sampling))


def on_text(contender: str, setup: Setup, rows: Iterable[Any]) -> dict[str, Any]:
    from datasets import Dataset

    data = {"train_dataset": Dataset.from_list(list(rows)), "processing_class": tokenizer()}
    return data | {"model": peer_model(contender, setup)}


def train_trl(method: str, setup: Setup, given: dict[str, Any], tick: Callable[[], None], **changes: Any) -> None:
    """TRL's trainer for the method, which Unsloth also uses. `given` are its arguments, and `changes` its config's."""
    import trl

    class Ticks(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            tick()

    settings = {
        "per_device_train_batch_size": setup.rows, "gradient_accumulation_steps": 1, "max_steps": 1000,
        "train_sampling_strategy": "sequential", "gradient_checkpointing": setup.checkpointing,
        "bf16": bench.ON_GPU, "use_cpu": not bench.ON_GPU, "optim": "adamw_torch_fused",
        "logging_steps": 10, "report_to": "none", "save_strategy": "no", "disable_tqdm": True,
    }  # fmt: skip
    config = getattr(trl, f"{method}Config")(str(bench.scratch / "run"), **settings | changes)
    getattr(trl, f"{method}Trainer")(args=config, callbacks=[Ticks()], **given).train()


def curve(contender: str, steps: int, **options: Any) -> Figures:
    """`stock` is areno's loop around transformers' and PEFT's own layers, on padded rows. Nothing here is timed."""
    setup, rows, losses = Setup.of(contender, options), read("gsm8k-train.jsonl"), []
    changes = {"data.eval": 0.05, "train.steps": steps}
    changes |= {"engine.patch": False, "data.packing": False} if contender == "stock" else {}
    run = train_areno(contender, setup, changes, lambda record: losses.append(record["loss"]), train_data=rows)
    size = -(-steps // WINDOWS)
    windows = {
        f"{first + 1}-{min(first + size, steps)}": losses[first : first + size] for first in range(0, steps, size)
    }
    held_out = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])["eval_loss"]
    means = {f"Steps {name}": f"{statistics.mean(window):.4f}" for name, window in windows.items()}
    return means | {"Held out": f"{held_out:.4f}", "_losses": losses}


def preparation(contender: str, count: int) -> Figures:
    """The CPU time to tokenize GSM8K's rows, repeated and made distinct; and the time to find them in the cache."""
    from areno.data import load_tokenizer, prepare
    from areno.recipe import load_recipe

    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    with (path := bench.scratch / "rows.jsonl").open("w") as file:
        for number, row in zip(range(count), cycle(read("gsm8k-train.jsonl"))):
            print(json.dumps(row | {"question": f"{number}. {row['question']}"}), file=file)
    recipe = load_recipe({"model": TOKENIZER, "data": {"train": path, "eval": 0.01}})
    encoder, figures = load_tokenizer(recipe), {}
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    for title in ("First start s", "Second start s"):
        start = time.process_time()
        figures["Tokens"] = f"{prepare(recipe, encoder).summary['train']['tokens']:,}"
        figures[title] = f"{time.process_time() - start:.1f}"
    return figures | {"Extra MB": (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) // 1024}
