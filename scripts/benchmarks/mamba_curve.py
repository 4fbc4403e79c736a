"""Trains the `hybrid-scratch` model twice from one seed, fused and stock, and compares the loss curves.

    python scripts/benchmarks/mamba_curve.py gsm8k-train.jsonl [key=value ...]

The fused run packs its rows. The stock run pads them, since it would leak, and takes transformers' PyTorch scan.
"""

import json
import statistics
import sys
import tempfile
from pathlib import Path

import areno
from areno.recipe import load_recipe

WINDOW = 50


def train(data: Path, overrides: list[str], fused: bool) -> tuple[list[float], float, float]:
    """Each step's loss, the last held-out loss, and the median tokens per second."""
    with tempfile.TemporaryDirectory() as folder:
        text = Path(folder, "text.jsonl")
        rows = map(json.loads, data.read_text().splitlines())
        text.write_text("".join(json.dumps({"text": "\n".join(row.values())}) + "\n" for row in rows))
        settings = [f"data.train={text}", "data.columns=null", f"output={folder}/run", f"engine.patch={fused}"]
        settings += ["train.steps=300", "train.lr=1e-3", "train.eval_every=0", "train.samples=0", "train.save_every=0"]
        run = areno.train(load_recipe("hybrid-scratch", overrides=settings + overrides))
        lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    steps = [line for line in lines if "loss" in line]
    speed = statistics.median(line["tokens_per_second"] for line in steps)
    return [line["loss"] for line in steps], lines[-1]["eval_loss"], speed


if __name__ == "__main__":
    sys.modules["mamba_ssm"] = None  # type: ignore[assignment]
    (ours, *our_end), (stock, *stock_end) = (train(Path(sys.argv[1]), sys.argv[2:], fused) for fused in (True, False))
    print("steps      areno   stock  largest gap")
    for first in range(0, len(ours), WINDOW):
        a, b = ours[first : first + WINDOW], stock[first : first + WINDOW]
        gap = max(abs(x - y) for x, y in zip(a, b, strict=True))
        print(f"{first + 1:3}-{first + len(a):3} {statistics.mean(a):8.4f}{statistics.mean(b):8.4f}{gap:9.4f}")
    print(f"held out{our_end[0]:8.4f}{stock_end[0]:8.4f}\ntokens/s{our_end[1]:8.0f}{stock_end[1]:8.0f}")
