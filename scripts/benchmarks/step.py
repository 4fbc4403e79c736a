"""One training step on a GPU: areno beside its peers and the floor.

    python scripts/benchmarks/step.py                           # the whole table
    python scripts/benchmarks/step.py 1b:train,liger 8b:floor   # some of it

Random weights at published shapes, bf16, every token trained, fused AdamW, LoRA of rank 16 on all seven projections. A
figure is the mean of 10 steps in a row by the host's clock. The floor is the frozen products, forward and input
gradient, plus PyTorch's attention. `train` is the step of `areno train`: packed rows, CUDA graphs, and clipping too.
`patch` is `areno.patch` in the same plain loop as the peers. Peers change transformers for good, so each has its own
process.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import measure
import torch
import torch.nn.functional as F
from plain_step import plain_step
from shapes import PROJECTIONS, SHAPES, random_model


@dataclass(frozen=True)
class Work:
    shape: str
    rows: int
    contenders: str
    length: int = 2048
    lora: bool = True
    nf4: bool = False
    checkpointing: bool = False
    cap_gb: float | None = None


WORKS = {
    "1b": Work("llama-1b", 4, "floor,train,train-streams,patch,unsloth,compile,liger,stock"),
    "8b": Work("llama-8b", 2, "floor,train,train-fp8,patch,unsloth,compile,liger"),
    "1b-full": Work("llama-1b", 4, "patch,liger", lora=False),
    "8b-16k": Work("llama-8b", 1, "patch-offload", length=16384, checkpointing=True, cap_gb=24),
    "8b-nf4": Work("llama-8b", 1, "train,patch,unsloth", nf4=True, checkpointing=True, cap_gb=10),
}
OURS = ("train", "patch")
LORA = {"r": 16, "lora_alpha": 32, "target_modules": PROJECTIONS}


def floor(work: Work) -> Callable[[], Any]:
    shape, tokens = SHAPES[work.shape], work.rows * work.length
    width, inner, layers = shape["hidden_size"], shape["intermediate_size"], shape["num_hidden_layers"]
    heads, kv_heads = shape["num_attention_heads"], shape["num_key_value_heads"]

    def draw(*size: int) -> torch.Tensor:
        return torch.randn(size, device="cuda", dtype=torch.bfloat16)

    def operands(inputs: int, outputs: int) -> tuple[torch.Tensor, ...]:
        return draw(tokens, inputs), draw(outputs, inputs) / 50, draw(tokens, outputs) / 1000

    qkv_width = width + 2 * kv_heads * width // heads
    layer = [operands(width, qkv_width), operands(width, width), operands(width, 2 * inner), operands(inner, width)]
    products = [*layer * layers, operands(width, shape["vocab_size"])]
    qkv = [draw(work.rows, n, work.length, width // heads).requires_grad_() for n in (heads, kv_heads, kv_heads)]

    def step() -> None:
        for x, weight, dy in products:
            torch.mm(x, weight.T)
            torch.mm(dy, weight)
        for _ in range(layers):
            out = F.scaled_dot_product_attention(*qkv, is_causal=True, enable_gqa=True)
            torch.autograd.grad(out, qkv, out)

    return step


def saved(work: Work) -> str:
    """The model as a folder, for what loads only from one. All workers share it."""
    folder = Path(os.environ["BENCHMARK_MODELS"], work.shape)
    if not folder.exists():
        random_model(work.shape).save_pretrained(folder)
        torch.cuda.empty_cache()
    return str(folder)


def base_model(work: Work) -> Any:
    if not work.nf4:
        return random_model(work.shape)
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    options = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": "bfloat16"}
    quantization = BitsAndBytesConfig(load_in_4bit=True, **options)
    return AutoModelForCausalLM.from_pretrained(saved(work), quantization_config=quantization, device_map={"": 0})


def areno_model(work: Work, variant: str) -> Any:
    from areno import engine
    from areno.models.added_streams import add_streams

    model = engine.add_lora(base_model(work)) if work.lora else base_model(work)
    if variant == "streams":
        add_streams(model, 4)
    if variant == "fp8":
        engine.quantize_fp8(model)
    engine.set_checkpointing(model, "offload" if variant == "offload" else work.checkpointing)
    if (report := engine.patch(model)).skipped:
        raise RuntimeError(str(report))
    return model


def unsloth_model(work: Work, tokenizer: str) -> Any:
    from unsloth import FastLanguageModel  # isort: skip
    from transformers import AutoTokenizer

    # Its own offloading checkpoints are slower on rows this short.
    options = {"max_seq_length": work.length, "use_gradient_checkpointing": work.checkpointing}
    folder = saved(work)
    AutoTokenizer.from_pretrained(tokenizer).save_pretrained(folder)
    model, _ = FastLanguageModel.from_pretrained(folder, dtype=torch.bfloat16, load_in_4bit=work.nf4, **options)
    return FastLanguageModel.get_peft_model(model, **LORA, **options)


def transformers_model(work: Work, contender: str) -> Any:
    """Stock, with Liger's kernels, or with compiled layers and Liger's loss."""
    from peft import LoraConfig, get_peft_model

    if contender != "stock":
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama(**dict.fromkeys(("rope", "rms_norm", "swiglu"), contender == "liger"))
    base = base_model(work)
    model = get_peft_model(base, LoraConfig(**LORA)) if work.lora else base
    for layer in base.model.layers if contender == "compile" else ():
        layer.compile()
    return model


def training_step(work: Work, contender: str, tokenizer: str = "") -> Callable[[], Any]:
    if contender == "floor":
        return floor(work)
    name, _, variant = contender.partition("-")
    if name in OURS:
        model = areno_model(work, variant)
    else:
        model = unsloth_model(work, tokenizer) if name == "unsloth" else transformers_model(work, name)
    model.train()
    ids = torch.randint(100, SHAPES[work.shape]["vocab_size"], (work.rows, work.length), device="cuda")
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    if work.cap_gb and name in OURS:
        torch.cuda.set_per_process_memory_fraction(work.cap_gb * 1e9 / torch.cuda.mem_get_info()[1])
    if name == "train":
        from loop_step import loop_step

        return loop_step(model, ids)
    return plain_step(model, ids)


def run(name: str, contender: str, tokenizer: str) -> dict[str, Any]:
    work = WORKS[name]
    step = training_step(work, contender, tokenizer)
    captured = torch.cuda.max_memory_allocated() if contender.startswith("train") else 0
    step()
    torch.cuda.empty_cache()
    with measure.alone():
        step()
        peak = max(measure.peak_bytes(step), captured)
        ms = measure.steady_ms(step, 10 if work.length <= 2048 else 1)
        busy = measure.busy_ms(step)
        torch.cuda.empty_cache()
    return {"ms": ms, "busy": busy, "tokens/s": 1e3 * work.rows * work.length / ms, "GiB": peak / 2**30}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("works", nargs="*", default=list(WORKS), metavar="WORK[:CONTENDER,...]")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="any; Unsloth needs one")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        print(json.dumps(run(*arguments.works, arguments.tokenizer)), flush=True)  # type: ignore[call-arg]
        return
    models = tempfile.TemporaryDirectory()
    os.environ["BENCHMARK_MODELS"] = models.name
    print("| Work | Contender | ms | GPU busy, ms | tokens/s | Peak GiB |\n| --- | --- | --- | --- | --- | --- |")
    for name, _, contenders in (work.partition(":") for work in arguments.works):
        for contender in (contenders or WORKS[name].contenders).split(","):
            command = [sys.executable, __file__, "--worker", "--tokenizer", arguments.tokenizer, name, contender]
            done = subprocess.run(command, capture_output=True, text=True, check=False)
            if done.returncode:
                cells = f"failed: {done.stderr.strip().rpartition(chr(10))[2]}"
            else:
                found = json.loads([line for line in done.stdout.splitlines() if line.startswith("{")][-1])
                cells = "{ms:.1f} | {busy:.1f} | {tokens/s:.0f} | {GiB:.2f}".format(**found)
            print(f"| {name} | {contender} | {cells} |", flush=True)
    models.cleanup()


if __name__ == "__main__":
    main()
