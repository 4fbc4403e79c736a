"""Time and memory to prepare many rows, and to start a second time.

python scripts/benchmarks/data.py gsm8k-train.jsonl --rows 1000000
"""

import argparse
import json
import os
import resource
import tempfile
import time
from itertools import cycle
from pathlib import Path

from areno.data import load_tokenizer, prepare
from areno.recipe import load_recipe


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sample", type=Path, help="JSONL with `question` and `answer`, repeated and made distinct")
    parser.add_argument("--rows", type=int, nargs="+", default=[10_000, 100_000, 1_000_000])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    sample = [json.loads(line) for line in arguments.sample.read_text(encoding="utf-8").splitlines()]

    with tempfile.TemporaryDirectory() as folder:
        os.environ["ARENO_CACHE"], path = folder, Path(folder, "rows.jsonl")
        recipe = load_recipe({"model": arguments.model, "data": {"train": path, "eval": 0.01}})
        tokenizer = load_tokenizer(recipe)
        start_up = peak_megabytes()
        for count in sorted(arguments.rows):
            with path.open("w") as file:
                for number, row in zip(range(count), cycle(sample)):
                    print(json.dumps(row | {"question": f"{number}. {row['question']}"}), file=file)
            seconds = []
            for _ in range(2):
                start = time.process_time()
                tokens = prepare(recipe, tokenizer).summary["train"]["tokens"]
                seconds.append(time.process_time() - start)
            print(
                f"{count:,} rows, {tokens:,} tokens: {seconds[0]:.1f} s of CPU, {seconds[1]:.1f} s the second time, "
                f"{peak_megabytes() - start_up:.0f} MB beyond start-up",
                flush=True,
            )


if __name__ == "__main__":
    main()
