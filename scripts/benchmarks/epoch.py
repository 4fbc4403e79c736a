"""An epoch of GSM8K, 8 rows a step: `areno train` beside Unsloth's and TRL's own trainers.

    python scripts/benchmarks/epoch.py gsm8k-train.jsonl                         # on a GPU, both shapes
    python scripts/benchmarks/epoch.py gsm8k-train.jsonl llama-1b:areno,unsloth  # some of it
    python scripts/benchmarks/epoch.py gsm8k-train.jsonl cpu:areno,trl --steps 6 # SmolLM2-135M-Instruct, float32

On a GPU: random weights at published shapes, in bf16. Everywhere: SmolLM2's chat template, the loss on the answer,
LoRA of rank 16 on all seven projections, fused AdamW, no checkpointing, evaluation or sample answers. Each contender
has a process of its own, with empty caches of kernels and tokens. Rows per second are those after the warm-up.
The whole time is the process's: imports, loading, tokenizing, compiling and saving.
A CPU's busy time is summed over its cores. TRL runs on a CPU only before version 1.15.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import psutil

ROWS = 8
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Clock:
    """Hears of the end of each step. It times a stretch after the warm-up, whose last steps it profiles on a GPU."""

    def __init__(self, steps: int, profiled: int) -> None:
        import torch

        self.cuda, self.steps = torch.cuda if torch.cuda.is_available() else None, steps
        # A peer goes on compiling as it meets new lengths, so the warm-up is long.
        self.warm, self.profiled, self.seconds = (2 * steps // 5, profiled, 3.0) if self.cuda else (1, 0, math.inf)
        self.profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) if self.cuda else None
        self.figures = {"paused": 0.0}
        self.started, self.lock = math.inf, ExitStack()

    def tick(self, step: int) -> None:
        if "ms" in self.figures:
            return
        if step in (self.warm - self.profiled, self.warm):
            with self._pausing():
                self._prepare(step)
            self.started, self.cpu_started = time.perf_counter(), time.process_time()
        elif step > self.warm and (step == self.steps or time.perf_counter() > self.started + self.seconds):
            with self._pausing() as now:
                self._finish(step - self.warm, now)

    def _prepare(self, step: int) -> None:
        if self.profiler and step < self.warm:
            import measure

            measure.profile(lambda: None)  # the profiler's first start takes seconds
            self.lock.enter_context(measure.alone())
            self.profiler.start()
        elif self.profiler:
            self.profiler.stop()

    def _finish(self, steps: int, now: float) -> None:
        self.figures["ms"] = 1e3 * (now - self.started) / steps
        self.figures["busy"] = 1e3 * (time.process_time() - self.cpu_started) / steps
        self.lock.close()
        if self.cuda and self.profiler:
            kernels = [event for event in self.profiler.events() if event.device_type.name == "CUDA"]
            self.figures["busy"] = sum(event.self_device_time_total for event in kernels) / 1e3 / self.profiled
            self.figures["GiB"] = self.cuda.max_memory_allocated() / 2**30
        age = time.time() - psutil.Process().create_time()
        print(
            f"{age:.0f} s after the start, timed {steps} steps to {self.warm + steps}: {self.figures}",
            file=sys.stderr,
            flush=True,
        )

    @contextmanager
    def _pausing(self) -> Iterator[float]:
        """The clock's own work counts towards nothing."""
        if self.cuda:
            self.cuda.synchronize()
        now = time.perf_counter()
        yield now
        self.figures["paused"] += time.perf_counter() - now


def train_areno(model: str, data: Path, steps: int, output: Path, variant: str) -> Clock:
    import areno
    from areno.trainer.logging.journal import Journal

    clock, add_step = Clock(steps, profiled=20), Journal.add_step

    def add_step_and_tick(journal: Journal, step: int, *arguments: Any) -> None:
        add_step(journal, step, *arguments)
        clock.tick(step)

    Journal.add_step = add_step_and_tick  # type: ignore[method-assign,assignment]
    engine = {"cuda_graphs": False} if variant == "eager" else {}
    settings = {"steps": steps, "batch_size": ROWS, "samples": 0, "save_every": 0}
    areno.train({"model": model, "data": str(data), "train": settings, "engine": engine, "output": output})
    return clock


def train_peer(model: str, data: Path, steps: int, output: Path, peer: str, variant: str) -> Clock:
    if peer == "unsloth":
        from unsloth import FastLanguageModel  # before the libraries that it patches
    import torch
    from datasets import Dataset
    from peft import LoraConfig, get_peft_model
    from shapes import PROJECTIONS
    from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq, Trainer, TrainerCallback
    from trl import SFTConfig, SFTTrainer

    clock, on_gpu = Clock(steps, profiled=3), torch.cuda.is_available()
    dtype, lora = (
        torch.bfloat16 if on_gpu else torch.float32,
        {"r": 16, "lora_alpha": 32, "target_modules": PROJECTIONS},
    )
    if peer == "unsloth":
        lean = {"max_seq_length": 1024, "use_gradient_checkpointing": False}
        base, tokenizer = FastLanguageModel.from_pretrained(model, dtype=dtype, load_in_4bit=False, **lean)
        adapted = FastLanguageModel.get_peft_model(base, **lora, **lean)
    else:
        tokenizer = AutoTokenizer.from_pretrained(model)
        adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(model, dtype=dtype), LoraConfig(**lora))

    def example(row: dict[str, str]) -> dict[str, str]:
        asked = [{"role": "user", "content": row["question"]}]
        prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True, tokenize=False)
        return {"prompt": prompt, "completion": row["answer"] + tokenizer.eos_token}

    def encode(row: dict[str, str]) -> dict[str, list[int]]:
        prompt, completion = tokenizer([row["prompt"], row["completion"]])["input_ids"]
        return {"input_ids": prompt + completion, "labels": [-100] * len(prompt) + completion}

    class Ticks(TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            clock.tick(state.global_step)

    # "rows" takes a step's rows one by one, which pads nothing.
    at_once = 1 if variant == "rows" else ROWS
    settings = SFTConfig(
        str(output), per_device_train_batch_size=at_once, gradient_accumulation_steps=ROWS // at_once, max_steps=steps,
        bf16=on_gpu, use_cpu=not on_gpu, optim="adamw_torch_fused", gradient_checkpointing=False, learning_rate=2e-4,
        report_to="none", save_strategy="no", logging_steps=10, disable_tqdm=True,
    )  # fmt: skip
    rows = Dataset.from_list([example(json.loads(line)) for line in data.read_text().splitlines()])
    if peer in ("stock", "liger"):  # transformers' own Trainer, which takes token ids
        settings.use_liger_kernel = peer == "liger"
        encoded = [encode(row) for row in rows]
        trainer = Trainer(adapted, settings, DataCollatorForSeq2Seq(tokenizer), encoded, callbacks=[Ticks()])
    else:
        trainer = SFTTrainer(adapted, settings, train_dataset=rows, processing_class=tokenizer, callbacks=[Ticks()])
    trainer.train()
    adapted.save_pretrained(output / "final")
    return clock


def random_model_folder(shape: str, tokenizer: str, folder: Path) -> str:
    import torch
    from shapes import random_model
    from transformers import AutoTokenizer

    random_model(shape).save_pretrained(folder)
    AutoTokenizer.from_pretrained(tokenizer).save_pretrained(folder)
    torch.cuda.empty_cache()
    return str(folder)


def work(data: Path, steps: int, model: str, contender: str) -> None:
    name, _, variant = contender.partition("-")
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch) / "run"
        if name == "areno":
            clock = train_areno(model, data, steps, output, variant)
        else:
            clock = train_peer(model, data, steps, output, name, variant)
    print("\n" + json.dumps(clock.figures), flush=True)


def table_row(data: Path, steps: int, model: str, contender: str, on_gpu: bool) -> str:
    command = [sys.executable, __file__, str(data), model, contender, "--steps", str(steps), "--worker"]
    with tempfile.TemporaryDirectory() as caches:
        names = ("ARENO_CACHE", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "UNSLOTH_COMPILE_LOCATION")
        environment = os.environ | {name: f"{caches}/{name.lower()}" for name in names}
        environment |= {} if on_gpu else {"CUDA_VISIBLE_DEVICES": ""}
        started = time.perf_counter()
        done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=False)
        elapsed = time.perf_counter() - started
    if done.returncode:
        return "failed"
    found = json.loads(done.stdout.splitlines()[-1])
    whole, busy, peak = elapsed - found["paused"], f"{found['busy']:.1f}", f"{found['GiB']:.2f}" if on_gpu else ""
    return f"{1e3 * ROWS / found['ms']:.3g} | {found['ms']:.1f} | {busy} | {peak} | {steps} | {whole:.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="GSM8K's training split as JSONL")
    everything = ["smollm2-135m:areno,areno-eager,unsloth,trl", "llama-1b:areno,areno-eager,unsloth,trl,liger,stock"]
    parser.add_argument("works", nargs="*", default=everything, metavar="SHAPE:CONTENDER,...")
    parser.add_argument("--steps", type=int, help="fewer than an epoch's; on a GPU, at least 60")
    parser.add_argument("--tokenizer", default=SMOL)
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    data = arguments.data.resolve()
    steps = arguments.steps or -(-len(data.read_text().splitlines()) // ROWS)
    if arguments.worker:
        work(data, steps, *arguments.works)
        return
    print("| Shape | Contender | rows/s | ms a step | Device busy, ms | Peak GiB | Steps | Whole time, s |")
    print("| --- " * 8 + "|")
    for shape, _, contenders in (work.partition(":") for work in arguments.works):
        with tempfile.TemporaryDirectory() as folder:
            model = SMOL if shape == "cpu" else random_model_folder(shape, arguments.tokenizer, Path(folder))
            for contender in contenders.split(","):
                cells = table_row(data, steps, model, contender, on_gpu=shape != "cpu")
                print(f"| {shape} | {contender} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
