import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(("capability", "shared_memory"), [(86, 99 * 1024), (90, 227 * 1024)], ids=["RTX 3090", "H100"])
def test_the_kernels_compile_and_fit(capability, shared_memory):
    command = [sys.executable, Path(__file__).with_name("compile_ahead.py"), str(capability)]
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    kernels = [json.loads(line) for line in done.stdout.splitlines()]
    assert len(kernels) > 20
    assert [kernel for kernel in kernels if kernel["shared"] > shared_memory] == []

    # The scan's rehearsal asks for every binary that the real passes launch, and for no other.
    scans = [kernel for kernel in kernels if kernel["module"].startswith("areno.ops.state_space")]
    assert len(scans) > 10
    assert [kernel for kernel in scans if not (kernel["ahead"] and kernel.get("launched"))] == []
