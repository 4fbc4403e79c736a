"""Reading finished runs, and running them in real processes.

The processes are forked from a server that has imported torch already, so each starts in a fraction of a second.
"""

import json
import multiprocessing.forkserver
import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from areno.cli import main
from areno.trainer.distributed.launch import STORE
from areno.trainer.logging.journal import Journal
from tests import tiny

LOOPBACK = "lo" if sys.platform == "linux" else "lo0"
ON_ONE_CORE = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload([__name__, "tests.trainer.preloaded"])


def recipe_file(folder, name="run", **sections):
    """`tiny.recipe` as a file, whose run is `folder/name`."""
    path = folder / f"{name}.yaml"
    path.write_text(json.dumps(tiny.recipe(folder, output=str(folder / name), **sections)))
    return path


def weights(run):
    (file,) = (run / "final").glob("*model.safetensors")
    return load_file(file)


def record(run):
    return json.loads((run / "run.json").read_text())


def history(run):
    """metrics.jsonl without the timings."""
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [{key: value for key, value in line.items() if key != "tokens_per_second"} for line in lines]


def assert_identical(run, other):
    torch.testing.assert_close(weights(run), weights(other), rtol=0, atol=0)
    assert history(run) == history(other)


def assert_same_result(run, other):
    """As far as float32 allows when sums are taken in another order."""
    torch.testing.assert_close(weights(run), weights(other), rtol=1e-4, atol=2e-6)
    assert history(run) == [pytest.approx(line, rel=2e-5) for line in history(other)]


def after_step(step, action):
    """In a process of `Command`: calls `action()` when that step has been queued."""
    original = Journal.add_step

    def add_step(journal, number, *arguments):
        original(journal, number, *arguments)
        if number == step:
            action()

    Journal.add_step = add_step


class Command:
    """`areno ARGUMENTS` on the CPU, in `ranks` processes. Each first calls `prepare(rank)`."""

    def __init__(self, *arguments, ranks=1, prepare=None):
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name) / "log"
        environment = os.environ | ON_ONE_CORE
        with mock.patch.dict(os.environ, ON_ONE_CORE):
            multiprocessing.forkserver.ensure_running()
        if ranks > 1:
            environment |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks), "GLOO_SOCKET_IFNAME": LOOPBACK}
            environment[STORE] = str(Path(self._folder.name) / "store")
        self.processes = [
            _context.Process(target=_run, args=(list(map(str, arguments)), environment, rank, prepare, self._log))
            for rank in range(ranks)
        ]
        for process in self.processes:
            process.start()

    def wait(self):
        """Gives the first process's exit status, and what all of them printed."""
        with self._folder:
            for process in self.processes:
                process.join(timeout=300)
                process.kill()
            return self.processes[0].exitcode, self._log.read_text()


def finish(*arguments, **options):
    status, printed = Command(*arguments, **options).wait()
    assert status == 0, printed
    return printed


def _run(arguments, environment, rank, prepare, log):
    os.environ.update(environment)
    if STORE in environment:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    sys.stdout = sys.stderr = log.open("a", buffering=1)
    if prepare:
        prepare(rank)
    main(arguments)
