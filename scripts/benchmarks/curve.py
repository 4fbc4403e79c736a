"""Trains one model several times from one seed, fused and stock, and compares the loss curves.

    python scripts/benchmarks/curve.py dense gsm8k-train.jsonl [key=value ...]
    python scripts/benchmarks/curve.py hybrid gsm8k-train.jsonl [key=value ...]

`dense` is LoRA on random weights at the Llama-3.2-1B shape, also in FP8. `hybrid` is the `hybrid-scratch` recipe on
the rows as plain text; its stock run pads them, since it would leak, and takes transformers' PyTorch scan.
"""

import json
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

from shapes import SHAPES

import areno
from areno.recipe import load_recipe

WINDOW = 50
RUNS = {"stock": ["engine.patch=false"], "areno": []}


def dense(data: Path, folder: Path) -> tuple[Any, list[str], dict[str, list[str]]]:
    """The recipe, the changes to it, and each run's own."""
    config = {"model_type": "llama", **SHAPES["llama-1b"]}
    recipe = {
        "model": {"name": "HuggingFaceTB/SmolLM2-135M-Instruct", "init": "random", "config": config},
        "data": {"train": str(data), "eval": 0.05},
        "train": {"steps": 200, "batch_size": 8},
    }
    return recipe, [], RUNS | {"fp8": ["model.quantize=fp8"]}


def hybrid(data: Path, folder: Path) -> tuple[Any, list[str], dict[str, list[str]]]:
    text, rows = folder / "text.jsonl", map(json.loads, data.read_text().splitlines())
    text.write_text("".join(json.dumps({"text": "\n".join(row.values())}) + "\n" for row in rows))
    return "hybrid-scratch", [f"data.train={text}", "data.columns=null", "train.steps=300", "train.lr=1e-3"], RUNS


def main(case: str, data: str, *overrides: str) -> None:
    sys.modules["mamba_ssm"] = None  # type: ignore[assignment]
    losses, held_out = {}, {}
    with tempfile.TemporaryDirectory() as folder:
        recipe, changes, runs = {"dense": dense, "hybrid": hybrid}[case](Path(data), Path(folder))
        changes += ["train.eval_every=0", "train.samples=0", "train.save_every=0", *overrides]
        for name, own in runs.items():
            run = areno.train(load_recipe(recipe, [*changes, *own, f"output={folder}/{name}"]))
            lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
            losses[name], held_out[name] = [line["loss"] for line in lines if "loss" in line], lines[-1]["eval_loss"]

    print("Mean loss, and the largest gap to stock in one step\n| Steps |", " | ".join(runs), "|")
    for first in range(0, len(losses["stock"]), WINDOW):
        windows = [curve[first : first + WINDOW] for curve in losses.values()]
        gaps = [max(abs(x - y) for x, y in zip(window, windows[0], strict=True)) for window in windows]
        cells = [f"{statistics.mean(window):.4f} ({gap:.4f})" for window, gap in zip(windows, gaps, strict=True)]
        print(f"| {first + 1}-{first + len(windows[0])} |", " | ".join(cells), "|")
    print("| Held out |", " | ".join(f"{loss:.4f}" for loss in held_out.values()), "|")


if __name__ == "__main__":
    main(*sys.argv[1:])
