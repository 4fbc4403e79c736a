"""What is measured. A case is one table, and each of its works has a row for each contender.

A work's options go to the case's function; `models.Setup` has those of a training run. Two are the harness's own:

    gib   About the most GPU memory that a row takes. It decides how many rows warm up side by side.
    cpu   Hides the GPU.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Figures = dict[str, Any]
"""A row's cells, by the title of their column. A title that starts with _ is not a column."""


class Work:
    def __init__(self, name: str, contenders: str, **options: Any) -> None:
        self.name, self.contenders, self.options = name, contenders.split(), options


@dataclass(frozen=True)
class Case:
    title: str
    function: str
    """MODULE.FUNCTION, which takes a contender and the options, and returns the figures."""
    tiny: dict[str, Any]
    """The options that `--tiny` changes."""
    works: list[Work]
    compare: Callable[[dict[str, Figures]], None] | None = None
    """Adds the cells that need several rows. It takes the rows of one work, by contender."""


def training(shape: str, contenders: str, name: str = "", **options: Any) -> Work:
    return Work(f"{shape}-{name}" if name else shape, contenders, shape=shape, **options)


def gap_to_stock(rows: dict[str, Figures]) -> None:
    truth = rows.get("stock", {}).get("_losses")
    for contender, figures in rows.items():
        if truth and contender != "stock" and "_losses" in figures:
            gaps = [abs(ours - stock) for ours, stock in zip(figures["_losses"], truth, strict=True)]
            figures["Largest gap to stock"] = f"{max(gaps):.4f}"


def over_its_parts(rows: dict[str, Figures]) -> None:
    whole, *parts = (float(rows.get(contender, {}).get("ms", 0)) for contender in ("areno", "sft", "teacher"))
    if whole and all(parts):
        rows["areno"]["Over sft + teacher"] = f"{whole / sum(parts):.2f}"


FEW_ROWS = {"rows": 2, "warm": 1, "timed": 1, "profiled": 1}
SMALL = FEW_ROWS | {"length": 32}
SMALL_MODEL = SMALL | {"layers": None, "checkpoint": None, "train.steps": 1000}
LONG = {"rows": 1, "nf4": True, "warm": 1, "timed": 1}
ONE_STEP = LONG | {"timed": 0, "train.steps": 1}
SAMPLING = {"rows": 64, "length": 128, "warm": 1, "timed": 1}
EXPERTS = {"rows": 2, "layers": 8, "experts": True}

CASES = {
    "step": Case("A LoRA step", "steps.step", SMALL_MODEL, [
        training("qwen3.5-0.8b", "floor areno unsloth", rows=4, gib=22),
        training("qwen3.5-4b", "floor areno unsloth", rows=2, gib=40),
        training("gemma4-e4b", "floor areno unsloth", rows=2, gib=50),
        training("llama-1b", "floor areno areno-streams patch compile-liger unsloth liger stock", rows=4, gib=30),
        training("llama-8b", "floor areno areno-fp8 patch compile-liger unsloth liger", rows=2, gib=45),
        training("qwen3-30b-a3b", "floor areno areno-nf4 unsloth", **EXPERTS, gib=24),
        training("mamba2-370m", "floor areno patch stock-mamba_ssm", rows=4, gib=18),
    ]),
    "all-weights": Case("A step on all weights", "steps.step", SMALL_MODEL, [
        training("llama-1b", "floor areno areno-graphs patch compile-liger liger", rows=4, lora=False, gib=42),
    ]),
    "4-bit": Case("One checkpointed row in 4 bits", "steps.step", SMALL_MODEL, [
        training("llama-8b", "areno patch unsloth", "2k", rows=1, nf4=True, checkpointing=True, gib=20),
        training("llama-8b", "areno areno-offload areno-unrepeatable unsloth", "32k", **LONG, length=32768,
                 checkpointing=True, gib=26),
    ]),
    "capped": Case("One row under a cap on memory", "steps.step", SMALL_MODEL, [
        training("qwen3.5-4b", "areno", "12gb", rows=1, timed=2, cap_gb=12),
        training("llama-8b", "areno", "10gb", rows=1, nf4=True, timed=2, saved=True, cap_gb=10),
        training("gpt-oss-20b", "areno", "16gb", rows=1, timed=2, mxfp4=True, cap_gb=16),
        training("qwen3-30b-a3b", "areno", "24gb", **LONG, cap_gb=24),
        training("qwen3.5-35b-a3b", "areno", "24gb", **LONG, cap_gb=24),
        training("llama-8b", "areno", "96k-24gb", **ONE_STEP, length=96 * 1024, cap_gb=24),
        training("qwen3.5-4b", "areno", "128k-24gb", **ONE_STEP, length=128 * 1024, cap_gb=24),
    ]),
    # A peer goes on compiling as it meets new lengths, so the warm-up is long.
    "short-rows": Case("8 rows of GSM8K a step", "trainers.sft", FEW_ROWS, [
        training(shape, "areno unsloth trl", rows=8, warm=40, timed=20, profiled=3, gib=12)
        for shape in ("smollm2-135m", "llama-1b")
    ]),
    "cpu": Case("8 rows of GSM8K a step, on a CPU", "trainers.sft", FEW_ROWS, [
        training("smollm2-135m", "areno trl", rows=8, warm=1, timed=3, cpu=True, gib=0),
    ]),
    "dpo": Case("4 pairs a step", "trainers.dpo", FEW_ROWS, [
        training("llama-1b", "areno trl", rows=4, warm=16, timed=16, gib=24),
        training("llama-1b", "areno trl", "checkpointed", rows=4, warm=16, timed=16, checkpointing=True, gib=10),
    ]),
    "sampling": Case("64 rows at a time, after prompts of 128", "sampling.sample", SMALL | {"new_tokens": (2, 4)}, [
        training("llama-1b", "areno stock", **SAMPLING, new_tokens=(256, 256), gib=8),
        training("qwen3.5-0.8b", "areno", **SAMPLING, new_tokens=(256, 256), gib=8),
        training("llama-8b", "areno stock", **SAMPLING, new_tokens=(256, 256), gib=24),
        training("llama-1b", "areno", "equal", **SAMPLING, batches=2, profiled=0, new_tokens=(528, 528), gib=8),
        training("llama-1b", "areno", "spread", **SAMPLING, batches=16, profiled=0, new_tokens=(32, 1024), gib=8),
    ]),
    "grpo": Case("4 prompts a step, with 8 completions each", "trainers.grpo", FEW_ROWS | {"new_tokens": 4}, [
        training("llama-1b", "areno trl", rows=4, new_tokens=128, warm=8, timed=8, gib=22),
    ]),
    "gap": Case("The sampler against the trainer", "gap.gap", {"checkpoint": None, "steps": 2, "new_tokens": 4}, [
        training("smollm2-135m", "areno", dtype, dtype=dtype, rows=8, steps=8, new_tokens=64, gib=6)
        for dtype in ("bfloat16", "float16", "float32")
    ]),
    "distill": Case("A step of distillation", "steps.distill", SMALL_MODEL, [
        training("llama-1b", "sft teacher areno", "from-8b", teacher="llama-8b", rows=4, gib=36),
    ], over_its_parts),
    "images": Case("8 rows with an image each", "images.sft", FEW_ROWS | {"side": 64, "words": 8}, [
        training("qwen3.5-0.8b", "areno unsloth trl", rows=8, side=768, words=200, warm=5, timed=20, gib=30),
    ]),
    "sharing": Case("Rows with common prefixes", "sharing.step", FEW_ROWS | {"prompt": 192, "answer": 8}, [
        training(shape, f"areno areno-unshared {others}", name, work=name.split("-")[0], length=8192, gib=60, **options)
        for shape in ("llama-1b", "qwen3.5-0.8b")
        for name, others, options in [
            ("dpo", "", {"rows": 8}), ("grpo", "", {"rows": 32}), ("sft", "unsloth compile-liger", {"rows": 16}),
            ("dpo-one-pass", "", {"rows": 8, "train.micro_batch_tokens": 2**15, "engine.cuda_graphs": False}),
            ("turns", "areno-one-sequence", {"rows": 2}), ("nothing", "", {"rows": 8, "timed": 40}),
            *((name, "areno-shared", {"rows": 8, "warm": 8, "timed": 24}) for name in ("oasst", "glaive")),
        ]
    ]),
    "curve": Case("The loss on GSM8K, from one seed", "trainers.curve", {"steps": 4, "layers": None}, [
        training("llama-1b", "stock areno areno-fp8", rows=8, steps=200, gib=16),
        training("qwen3.5-0.8b", "stock areno", rows=8, steps=200, layers=12, gib=24),
        training("gemma4-e4b", "stock areno", rows=8, steps=200, layers=24, gib=32),
        training("qwen3-30b-a3b", "stock areno", rows=8, steps=200, layers=4, experts=True, gib=20),
        # The memory of transformers' own scan grows with the square of its chunks.
        training("mamba2-370m", "stock areno", rows=8, steps=200, layers=8, gib=24, **{"model.config.chunk_size": 16}),
    ], gap_to_stock),
    "attention": Case("Causal attention", "kernels.attention", SMALL, [
        Work(f"{rows}x{length}-d{dim}", "areno sdpa", rows=rows, length=length, heads=heads, dim=dim, gib=6)
        for rows, length, heads, dim in [
            (4, 2048, 32, 64), (2, 2048, 32, 128), (1, 32768, 32, 128),
            (2, 2048, 16, 256), (1, 16384, 16, 256), (2, 2048, 8, 512),
        ]
    ]),
    "delta-rule": Case("The gated delta rule", "kernels.delta_rule", SMALL | {"heads": 2}, [
        Work("4x2048", "areno areno-packed fla", rows=4, length=2048, heads=32, gib=14),
        Work("1x16384", "areno areno-packed fla", rows=1, length=16384, heads=32, gib=26),
    ]),
    "ssd": Case("Mamba-2's scan", "kernels.ssd", SMALL | {"heads": 8}, [
        Work(f"{rows}x{length}-h{heads}-g{groups}", "areno areno-packed mamba_ssm-128 mamba_ssm-256",
             rows=rows, length=length, heads=heads, groups=groups, gib=26)
        for rows, length, heads, groups in [(4, 2048, 80, 1), (1, 16384, 80, 1), (2, 4096, 128, 8)]
    ]),
    "mhc": Case("One hyper-connection site", "kernels.mhc_site", SMALL | {"width": 64}, [
        Work("c4096", "areno compile liger", width=4096, gib=6),
        Work("c2048", "areno", width=2048, gib=4),
        Work("c7168", "areno", width=7168, gib=6),
    ]),
    "activations": Case("Activations", "kernels.activation", SMALL, [
        Work(name, "areno", function=name, gib=4)
        for name in ("silu", "sigmoid", "softplus", "gelu", "silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul")
    ]),
    "data": Case("Preparing rows", "trainers.preparation", {"count": 50}, [
        Work("50k", "areno", count=50_000, cpu=True, gib=0),
        Work("1m", "areno", count=1_000_000, cpu=True, gib=0),
    ]),
}  # fmt: skip
