"""One LoRA step at the Mamba-2 370M shape: 4 x 2048 tokens, bfloat16, rank 16, fused AdamW, random weights.

    python scripts/benchmarks/mamba_step.py areno|transformers [--kernels]

transformers + PEFT runs mamba_ssm's scan, and adapts `in_proj` alone because PEFT refuses `out_proj`. areno is timed
with that, and with both; launched from Python, and replayed as a CUDA graph as `areno train` does.
"""

import json
import sys
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch
from measure import alone, peak_bytes, profile, wall_ms

SHAPE = {
    "vocab_size": 50288, "hidden_size": 1024, "num_hidden_layers": 48, "tie_word_embeddings": True,
    "num_heads": 32, "head_dim": 64, "state_size": 128, "n_groups": 1,
}  # fmt: skip
BATCH = (4, 2048)


def build(targets: list[str]) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    from areno.engine import add_lora

    torch.manual_seed(0)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model("mamba2", **SHAPE), dtype=torch.bfloat16)
    return add_lora(model, rank=16, alpha=32, targets=targets).train()


def training_step(model: Any, graphed: bool = False) -> Callable[[], torch.Tensor]:
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-5, fused=True)
    ids = torch.randint(SHAPE["vocab_size"], BATCH, generator=torch.Generator().manual_seed(0)).cuda()

    def passes() -> torch.Tensor:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, cache_enabled=not graphed):
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        return loss.detach()

    passes()
    if graphed:
        torch.cuda.empty_cache()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            captured = passes()

    def step() -> torch.Tensor:
        if graphed:
            graph.replay()
        loss = captured if graphed else passes()
        optimizer.step()
        return loss

    return step


def report(label: str, step: Callable[[], torch.Tensor]) -> None:
    loss = float(step())
    with alone():
        ms, kernels = wall_ms(step, 7), profile(step)
    row = {"contender": label, "clock_ms": round(ms, 1), "busy_ms": round(sum(ms for _, _, ms in kernels), 1)}
    if "graph" not in label:  # a graph's pool does not count as allocated
        row["peak_gib"] = round(peak_bytes(step) / 2**30, 1)
    print(json.dumps(row | {"first_loss": round(loss, 3)}), flush=True)
    for name, launches, ms in kernels[:30] if "--kernels" in sys.argv else ():
        print(f"{ms:8.2f} ms {launches:5} x {name[:110]}")


def run_transformers() -> None:
    from mamba_ssm.ops.triton import ssd_combined

    if find_spec("causal_conv1d") is None:  # transformers would still take the path that needs it
        del ssd_combined.mamba_split_conv1d_scan_combined
    report("transformers, in_proj", training_step(build(["in_proj"])))


def run_areno() -> None:
    sys.modules["mamba_ssm"] = None  # type: ignore[assignment]  # or the start-up probe would compile it
    import areno

    for targets in ["in_proj"], ["in_proj", "out_proj"]:
        model = build(targets)
        assert not areno.patch(model).skipped
        report(f"areno, {' + '.join(targets)}", training_step(model))
        report(f"areno, {' + '.join(targets)}, graph", training_step(model, graphed=True))


if __name__ == "__main__":
    {"areno": run_areno, "transformers": run_transformers}[sys.argv[1]]()
