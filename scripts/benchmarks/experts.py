"""One mixture-of-experts block, forward and backward, beside stock transformers (grouped products) and PEFT.

    python scripts/benchmarks/experts.py [SHAPE ...]

Random weights, bf16, 4096 tokens; the experts frozen, or under LoRA of rank 16. Memory is the peak above the weights.
"""

import sys
from typing import Any

import torch
from measure import alone, busy_ms, extra_bytes, kernel_ms
from transformers import AutoConfig, AutoModelForCausalLM

import areno
from areno.models.adapters import add_lora

TOKENS = 4096
SHAPES = {
    "qwen3-30b-a3b": ("qwen3_moe", {"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 128}),
    "gpt-oss-20b": ("gpt_oss", {"hidden_size": 2880, "intermediate_size": 2880, "num_local_experts": 32}),
    "mixtral-8x7b": ("mixtral", {"hidden_size": 4096, "intermediate_size": 14336, "num_local_experts": 8}),
}


def one_layer_model(shape: str, experts: bool) -> Any:
    model_type, sizes = SHAPES[shape]
    config = AutoConfig.for_model(model_type, num_hidden_layers=1, vocab_size=512, **sizes)
    with torch.device("cuda"):
        return add_lora(AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16), experts=experts)


def block_pass(model: Any) -> Any:
    block = model.get_base_model().model.layers[0].mlp
    x = torch.randn(1, TOKENS, model.config.hidden_size, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    inputs = [x, *(weight for weight in block.parameters() if weight.requires_grad)]

    def run() -> Any:
        with torch.autocast("cuda", torch.bfloat16):
            out = block(x)
        return torch.autograd.grad(out[0] if isinstance(out, tuple) else out, inputs, x)

    return run


def measure(run: Any) -> str:
    busy_ms(run)  # compiles, and starts the profiler
    with alone():
        return f"{kernel_ms(run, 100):6.2f} ms (busy {busy_ms(run):5.2f}) {extra_bytes(run) / 2**20:6.0f} MiB"


def main() -> None:
    for shape in sys.argv[1:] or SHAPES:
        for experts in (False, True):
            model = one_layer_model(shape, experts)
            run = block_pass(model)
            stock = measure(run)
            if "experts" not in (report := areno.patch(model)).patched.values():
                raise SystemExit(str(report))
            print(f"{shape:14} {'LoRA' if experts else 'frozen':6} stock {stock}   areno {measure(run)}", flush=True)
            del model, run, report


if __name__ == "__main__":
    main()
