"""One LoRA step at the Mamba-2 370M shape: 4 x 2048 tokens, bfloat16, rank 16, fused AdamW, random weights.

    python scripts/benchmarks/mamba_step.py areno|transformers [--kernels]

transformers + PEFT runs mamba_ssm's scan, and adapts `in_proj` alone because PEFT refuses `out_proj`. "areno.patch"
is the same loop on a patched model. "areno train" packs the rows into one and replays CUDA graphs.
"""

import gc
import json
import sys
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from measure import alone, profile, wall_ms
from plain_step import plain_step

SHAPE = {
    "vocab_size": 50288, "hidden_size": 1024, "num_hidden_layers": 48, "tie_word_embeddings": True,
    "num_heads": 32, "head_dim": 64, "state_size": 128, "n_groups": 1,
}  # fmt: skip
BATCH = (4, 2048)


def build(targets: list[str]) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    from areno.models.adapters import add_lora

    torch.manual_seed(0)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model("mamba2", **SHAPE), dtype=torch.bfloat16)
    return add_lora(model, rank=16, alpha=32, targets=targets).train()


def some_ids() -> torch.Tensor:
    return torch.randint(SHAPE["vocab_size"], BATCH, device="cuda")


def report(label: str, prepare: Callable[[], Callable[[], None]]) -> None:
    gc.collect()  # the model before this one
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    step = prepare()
    step()
    step()
    with alone():
        ms, kernels = wall_ms(step, 5), profile(step)
    row = {"contender": label, "clock_ms": round(ms, 1), "busy_ms": round(sum(ms for _, _, ms in kernels), 1)}
    print(json.dumps(row | {"peak_gib": round(torch.cuda.max_memory_allocated() / 2**30, 1)}), flush=True)
    for name, launches, ms in kernels[:20] if "--kernels" in sys.argv else ():
        print(f"{ms:8.2f} ms {launches:5} x {name[:110]}")


def run_transformers() -> None:
    from mamba_ssm.ops.triton import ssd_combined

    if find_spec("causal_conv1d") is None:  # transformers would still take the path that needs it
        del ssd_combined.mamba_split_conv1d_scan_combined
    report("transformers, in_proj", partial(plain_step, build(["in_proj"]), some_ids()))


def run_areno() -> None:
    sys.modules["mamba_ssm"] = None  # type: ignore[assignment]  # or the start-up probe would compile it
    from loop_step import loop_step

    import areno

    for targets in ["in_proj"], ["in_proj", "out_proj"]:
        model = build(targets)
        assert not areno.patch(model).skipped
        if "out_proj" not in targets:
            report("areno.patch, in_proj", partial(plain_step, model, some_ids()))
        report(f"areno train, {' + '.join(targets)}", partial(loop_step, model, some_ids()))


if __name__ == "__main__":
    {"areno": run_areno, "transformers": run_transformers}[sys.argv[1]]()
