"""The first forward + backward of `areno.ops.ssd`, in a new process and with an empty Triton cache, at each shape.

    python scripts/benchmarks/ssd_first_call.py

Compiling is the host's work, so run nothing else meanwhile.
"""

import json
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from measure import wall_ms
from ssd import SHAPES, both_passes, draw

from areno import ops

TARGET_S = 20


def first_call(shape: tuple[int, int, int, int]) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TRITON_CACHE_DIR"] = cache
        inputs, dy, _ = draw(*shape)
        ms = wall_ms(lambda: both_passes(ops.ssd, inputs, dy, None), runs=1)
        return {"seconds": round(ms / 1e3, 1), "kernels": len(list(Path(cache).glob("*/*.cubin")))}


if __name__ == "__main__":
    for shape in SHAPES:
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            found = process.submit(first_call, shape).result()
        print(json.dumps({"shape": shape} | found | {"met": found["seconds"] < TARGET_S}), flush=True)
