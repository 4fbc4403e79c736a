"""DPO and GRPO beside TRL, each through its own trainer, at the Llama-3.2-1B shape.

    python scripts/benchmarks/alignment.py dpo|grpo areno|trl DATA TOKENIZER [--variant NAME ...]

Random weights, bf16, LoRA rank 16 on every projection, rows in file order, 4 rows a step.

dpo: DATA has `prompt`, `chosen` and `rejected` as messages. Its first 64 pairs of up to 1024 tokens a side are trained
twice over. The second pass is timed, with the reference's log-probabilities.
grpo: DATA has `question`. Each gets 8 completions of 128 tokens. Two steps are timed, after one that warms up.
"""

import argparse
import gc
import json
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch
from measure import alone
from shapes import SHAPES
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, TrainerCallback

MODEL = {"model_type": "llama", **SHAPES["llama-1b"]}
ROWS, PAIRS, GROUP, NEW_TOKENS = 4, 64, 8, 128
STEPS = {"dpo": (PAIRS // ROWS, PAIRS // ROWS), "grpo": (1, 2)}
"""To warm up, and to time."""
VARIANTS: dict[str, dict[str, dict[str, Any]]] = {
    "areno": {
        "default": {},
        "no-graphs": {"engine": {"cuda_graphs": False}},
        "checkpointing": {"train": {"checkpointing": True}},
    },
    "trl": {
        "default": {},
        "checkpointing": {"gradient_checkpointing": True},
    },
}


class FinishedError(Exception):
    """Leaves a trainer once the timed steps are done."""


class Stopwatch(TrainerCallback):
    def __init__(self, method: str, locks: ExitStack) -> None:
        self.warm, self.timed = STEPS[method]
        self.locks, self.seconds = locks, 0.0

    def before(self, step: int) -> None:
        if step == self.warm + 1:
            self.locks.enter_context(alone())
            self.start = time.perf_counter()
        if step == self.warm + self.timed + 1:
            torch.cuda.synchronize()
            self.seconds = time.perf_counter() - self.start
            raise FinishedError

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.before(state.global_step + 1)


def reward(completion: str, row: Any) -> float:
    """Varies within every group, so that all completions are trained on."""
    return len(completion)


def read_rows(method: str, data: Path, tokenizer: Any) -> list[dict[str, Any]]:
    rows = [json.loads(line) for line in data.read_text().splitlines()]
    if method == "grpo":
        return [{"prompt": [{"role": "user", "content": row["question"]}]} for row in rows[: 4 * ROWS]]

    def length(messages: list[Any]) -> int:
        return len(tokenizer.apply_chat_template(messages, return_dict=False))

    fitting = [row for row in rows if all(length(row["prompt"] + row[side]) <= 1024 for side in ("chosen", "rejected"))]
    return fitting[:PAIRS]


def run_areno(method: str, rows: list[Any], tokenizer: Any, options: Any, watch: Stopwatch, folder: Path) -> None:
    from unittest.mock import patch

    import areno
    from areno.objectives import dpo, grpo

    class Timed({"dpo": dpo.DPO, "grpo": grpo.GRPO}[method]):
        def start(self, policy: Any, data: Any, once: Any, visited: Any) -> None:
            self.restart = lambda: super(Timed, self).start(policy, data, lambda name, compute: compute(), visited)
            self.restart()

        def collect(self, policy: Any, rows: Any, step: int) -> Any:
            watch.before(step)
            if method == "dpo" and step == watch.warm + 1:
                self.restart()  # the reference pass again, on the clock
            return super().collect(policy, rows, step)

    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    recipe = {
        "model": {"name": "llama-1b", "init": "random", "config": MODEL, "tokenizer": tokenizer.name_or_path},
        "method": method,
        "data": {"train": str(folder / "rows.jsonl")},
        "train": {"steps": 1000, "batch_size": ROWS, "shuffle": False, "samples": 0} | options.get("train", {}),
        "engine": options.get("engine", {}),
        "output": str(folder / "run"),
    }
    if method == "grpo":
        recipe["grpo"] = {"rewards": f"{__file__}:reward", "group_size": GROUP, "max_new_tokens": NEW_TOKENS}
    with patch(f"areno.objectives.{method}.{method.upper()}", Timed):
        areno.train(recipe)


def run_trl(method: str, rows: list[Any], tokenizer: Any, options: Any, watch: Stopwatch, folder: Path) -> None:
    import trl
    from datasets import Dataset
    from peft import LoraConfig

    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**MODEL), dtype=torch.bfloat16)
    settings = {
        "output_dir": str(folder),
        "per_device_train_batch_size": ROWS if method == "dpo" else ROWS * GROUP,
        "max_steps": 1000,
        "bf16": True,
        "optim": "adamw_torch_fused",
        "gradient_checkpointing": False,
        "report_to": "none",
        "save_strategy": "no",
        "disable_tqdm": True,
    }
    shared = {
        "train_dataset": Dataset.from_list(rows),
        "processing_class": tokenizer,
        "peft_config": LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"),
        "callbacks": [watch],
    }
    if method == "dpo":
        config = trl.DPOConfig(**settings | {"train_sampling_strategy": "sequential"} | options)
        trl.DPOTrainer(model, args=config, **shared).train()
    else:
        sampling = {"num_generations": GROUP, "max_completion_length": NEW_TOKENS, "shuffle_dataset": False}
        torch.backends.cuda.enable_cudnn_sdp(False)  # it would compile for every length of the growing cache
        config = trl.GRPOConfig(**settings | sampling | options)
        trl.GRPOTrainer(model, rewards_for_trl, args=config, **shared).train()


def rewards_for_trl(completions: list[Any], **_: Any) -> list[float]:
    return [reward(completion[0]["content"], None) for completion in completions]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("method", choices=STEPS)
    parser.add_argument("trainer", choices=VARIANTS)
    parser.add_argument("data", type=Path)
    parser.add_argument("tokenizer")
    parser.add_argument("--variant", nargs="+", default=["default"])
    arguments = parser.parse_args()
    method, trainer = arguments.method, arguments.trainer
    tokenizer = AutoTokenizer.from_pretrained(arguments.tokenizer)
    rows = read_rows(method, arguments.data, tokenizer)

    for variant in arguments.variant:
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        with tempfile.TemporaryDirectory() as folder, ExitStack() as locks, suppress(FinishedError):
            watch, run = Stopwatch(method, locks), run_areno if trainer == "areno" else run_trl
            run(method, rows, tokenizer, VARIANTS[trainer][variant], watch, Path(folder))
        print(
            f"{method} {trainer} {variant}: {1e3 * watch.seconds / watch.timed:.0f} ms a step, "
            f"{ROWS * watch.timed / watch.seconds:.1f} rows/s, "
            f"peak {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB allocated, "
            f"{torch.cuda.max_memory_reserved() / 2**30:.1f} reserved",
            flush=True,
        )


if __name__ == "__main__":
    main()
