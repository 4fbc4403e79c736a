"""The kernels compile for cards that are not here, and fit their shared memory.

Compiling is slow, so a card takes only what can differ on it. Ada has Ampere's tiles and instructions, and adds FP8.
float32 has one set of tiles, for the smallest memory. The kernels without products have one form for every card.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


def compiled(capability, groups):
    command = [sys.executable, Path(__file__).with_name("compile_ahead.py"), str(capability), *groups.split()]
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["TRITON_DEFAULT_FP_FUSION"] = "0"  # as from Triton 3.10 on
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


@pytest.mark.parametrize(
    ("capability", "kilobytes", "groups"),
    [
        pytest.param(86, 99, "products:bfloat16 products:float32 branches:bfloat16", id="RTX 3090"),
        pytest.param(89, 99, "fp8:bfloat16 others:bfloat16", id="RTX 4090"),
        pytest.param(90, 227, "products:bfloat16 branches:bfloat16 fp8:bfloat16", id="H100"),
        pytest.param(120, 99, "products:bfloat16 fp8:bfloat16", id="RTX 5090"),
    ],
)
def test_the_kernels_compile_and_fit(capability, kilobytes, groups):
    kernels = compiled(capability, groups)
    assert len(kernels) > 10
    assert any(kernel["multiplies"] for kernel in kernels)
    assert [kernel for kernel in kernels if kernel["shared"] > kilobytes * 1024 or not kernel["fuses"]] == []

    # A scan's rehearsal asks for every binary that the real passes launch, and for no other.
    for package in ("areno.ops.state_space", "areno.ops.delta_rule") if "products" in groups else ():
        scans = [kernel for kernel in kernels if kernel["module"].startswith(package)]
        assert len(scans) > 3
        assert [kernel for kernel in scans if not (kernel["ahead"] and kernel.get("launched"))] == []


def test_a_t4_gets_only_kernels_that_need_no_tensor_cores_and_fit():
    kernels = compiled(75, "products:float16 others:float16")
    assert len(kernels) > 10
    assert [kernel for kernel in kernels if kernel["multiplies"] or kernel["shared"] > 64 * 1024] == []
