"""What a GPU, and the machine around it, can do for the kernels. docs/devices.md has the table that follows from it."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from typing import NamedTuple

import torch


class Card(NamedTuple):
    capability: tuple[int, int]
    """NVIDIA's compute capability. AMD's cards report a number too, which means something else."""
    is_amd: bool = False

    @classmethod
    def of(cls, device: torch.device) -> "Card":
        properties = torch.cuda.get_device_properties(device)
        return cls((properties.major, properties.minor), torch.version.hip is not None)

    @property
    def runs_triton(self) -> bool:
        return self.is_amd or self.capability >= (7, 0)

    @property
    def runs_products(self) -> bool:
        """Whether the kernels that multiply matrices suit it: Triton uses its tensor cores, and a block gets 99 KB.

        A T4 fails on both counts, and cuBLAS and PyTorch's attention do use its tensor cores.
        """
        return not self.is_amd and self.capability >= (8, 0)

    @property
    def has_large_shared_memory(self) -> bool:
        """Whether a block gets the 227 KB of an H100 or B200."""
        return not self.is_amd and self.capability[0] in (9, 10)


def compiler_fault() -> str | None:
    """Why Triton could not build its launchers, which are Python extensions in C. It picks its compiler in this way."""
    if sys.platform != "linux":  # a port of Triton brings its own
        return None
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if compiler is None:
        return "there is no C compiler. Install gcc (`apt install gcc libc6-dev`), or name one in CC"
    headers = sysconfig.get_path("include", "posix_prefix")
    with tempfile.TemporaryDirectory() as folder:
        command = [compiler, "-shared", "-fPIC", f"-I{headers}", "-o", f"{folder}/trial.so", "-xc", "-"]
        try:
            built = subprocess.run(command, input=b"#include <Python.h>\n", capture_output=True, check=False)
        except OSError as error:
            return f"the C compiler {compiler} does not run: {error.strerror}"
    if built.returncode:
        cause = next((line for line in built.stderr.decode(errors="replace").splitlines() if "error" in line), "failed")
        return f"{compiler} cannot build a Python extension ({cause}). Install Python's headers (python3-dev)"
    return None
