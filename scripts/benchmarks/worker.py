"""The process of one row."""

import sys
import traceback
from importlib import import_module
from importlib.metadata import packages_distributions, version
from multiprocessing.connection import Connection
from pathlib import Path

from benchmarks.cases import Figures
from benchmarks.harness import Row

PEERS = {"unsloth": "unsloth", "liger": "liger_kernel", "trl": "trl", "fla": "fla", "mamba_ssm": "mamba_ssm"}
"""The package behind each word of a contender's name."""


def measure(row: Row, pipe: Connection, scratch: Path) -> Figures:
    packages = [PEERS[word] for word in row.contender.split("-") if word in PEERS]
    if "unsloth" not in packages:
        # transformers takes these kernels if it finds them, and then compiles them for minutes.
        sys.modules.update(dict.fromkeys({"fla", "mamba_ssm"} - set(packages)))
    for package in packages:  # Unsloth must come before the libraries that it patches
        import_module(package)
    installed = packages_distributions() if packages else {}
    versions = [f"{name} {version(name)}" for package in packages for name in installed.get(package, [])[:1]]

    from benchmarks import bench

    bench.start(pipe, scratch, row.tiny)
    options = {key: value for key, value in row.options.items() if key not in ("gib", "cpu")}
    module, function = row.function.split(".")
    figures = getattr(import_module(f"benchmarks.{module}"), function)(row.contender, **options)
    return figures | {"Notes": ", ".join([*versions, *bench.notes])}


def main() -> None:
    pipe = Connection(int(sys.argv[1]))
    row, scratch = pipe.recv()
    try:
        figures = measure(row, pipe, scratch)
    except Exception as error:
        traceback.print_exc()
        if isinstance(error, ModuleNotFoundError) and error.name in PEERS.values():
            figures = {"Notes": f"not measured: {error.name} is not installed"}
        else:
            place = traceback.extract_tb(error.__traceback__)[-1]
            cause = " ".join(f"{type(error).__name__}: {error}".split())[:300]
            figures = {"Notes": f"failed at {place.filename}:{place.lineno}: {cause}", "_failed": True}
    pipe.send(figures)


if __name__ == "__main__":
    main()
