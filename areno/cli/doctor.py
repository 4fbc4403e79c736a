"""`areno doctor`."""

import os
import platform
from collections.abc import Iterator
from typing import TYPE_CHECKING

import typer

from areno.runs.versions import LIBRARIES, installed
from areno.version import __version__

if TYPE_CHECKING:
    import torch

EXTRAS = ("bitsandbytes", "datasets", "tensorboard", "wandb", "gguf")


def doctor() -> None:
    """Report versions and devices, and check each kernel."""
    own = [("areno", __version__), ("python", f"{platform.python_version()} on {platform.platform()}")]
    _section("Versions", own + _versions(LIBRARIES))
    _section("\nOptional", [*_versions(EXTRAS), ("llama.cpp", _converter())])

    from areno.models.precision import chosen_dtype, default_device
    from areno.ops.card import compiler_fault
    from areno.ops.self_check import self_check
    from areno.recipe.schema import Model

    _section("\nDevices", list(_devices()))
    device = default_device()
    dtype = chosen_dtype(Model(name="any"), device)
    try:
        path, limit = _path(device)
    except (ValueError, RuntimeError) as error:
        print(f"\n{error}")
        raise typer.Exit(1) from None

    _section("\nKernels", [("C compiler", compiler_fault() or "no fault found"), ("in use", limit)])
    print(f"\n{path} on {device.type} in {str(dtype).removeprefix('torch.')}: relative error against float64")
    failed = False
    for finding in self_check(device, dtype):
        _section(None, [(finding.op, f"{finding.error:.0e}  {finding.failure or 'ok'}")])
        failed |= finding.failure is not None
    if failed:
        print("\nSome ops do not work here. With ARENO_BACKEND=torch, areno trains without its kernels.")
        raise typer.Exit(1)


def _path(device: "torch.device") -> tuple[str, str]:
    """What the ops run on, and which of the kernels that leaves."""
    import torch

    from areno.ops.backend import obstacle, use_triton, use_triton_products

    x = torch.empty(0, device=device)
    if use_triton_products(x):
        return "Triton kernels", "all"
    if use_triton(x):
        return "Triton kernels and PyTorch ops", "those without matrix products, which need an Ampere card or later"
    reason = (obstacle(x.device) or "ARENO_BACKEND is torch") if x.is_cuda else "they need an NVIDIA GPU"
    return "PyTorch ops", f"none: {reason}"


def _section(title: str | None, rows: list[tuple[str, str]]) -> None:
    if title:
        print(title)
    for name, value in rows:
        print(f"  {name:21}{value}", flush=True)


def _versions(packages: tuple[str, ...]) -> list[tuple[str, str]]:
    found = installed(packages)
    return [(name, found.get(name, "not installed")) for name in packages]


def _converter() -> str:
    from areno.export.llama_cpp import CONVERTER, LlamaCpp

    return str(LlamaCpp.at(None).converter or f"{CONVERTER} is not on PATH")


def _devices() -> Iterator[tuple[str, str]]:
    import psutil
    import torch

    memory = psutil.virtual_memory()
    yield "cpu", f"{os.cpu_count()} cores, {memory.available / 2**30:.1f} of {memory.total / 2**30:.1f} GiB free"
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        yield f"cuda:{index}", f"{gpu.name}, {gpu.total_memory / 2**30:.1f} GiB, capability {gpu.major}.{gpu.minor}"
    if torch.backends.mps.is_available():
        yield "mps", "Apple GPU"
    elif not torch.cuda.is_available():
        built = torch.version.cuda or torch.version.hip
        yield "gpu", f"none found by this torch, which is built for {built}" if built else "this torch is for CPUs only"
