"""What can befall a training process. Those that take a `rank` are a `prepare` for `runs.Command`."""

import math
import os
import resource
import signal
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

from areno import api
from areno.trainer import assemble, learner
from areno.trainer.graphs import NotCapturableError, Shape
from tests import tiny
from tests.trainer.runs import after_step


def kill_at_file_operation(number, folder, rank):
    """SIGKILL just before the process writes, renames or removes something in `folder` for the `number`th time."""
    seen = 0

    def count(event, arguments):
        nonlocal seen
        if event == "open":
            changes = arguments[2] & (os.O_WRONLY | os.O_RDWR) and str(arguments[0]).startswith(str(folder))
        else:
            changes = event in ("os.rename", "os.remove", "os.rmdir") and seen  # these may name a relative path
        seen += bool(changes)
        if changes and seen == number:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(count)


def signal_after_step(step, number, rank, only_rank=None):
    if only_rank in (None, rank):
        after_step(step, lambda: os.kill(os.getpid(), number))


def fill_disk_after_step(step, rank):
    """From then on the system refuses to let a file grow past 8 kB, which only tensors need."""
    after_step(step, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (8000, 8000)))


def fill_disk(rank):
    resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))


def hang_after_step(step, marker, rank):
    after_step(step, lambda: (marker.touch(), time.sleep(300)))


def finish_at_step(step, rank):
    api.train = partial(api.train, callbacks=[lambda record: record["step"] == step])


def poison(folder, lines):
    """Gives the model a token whose embedding is NaN, and puts it on those lines of the training data."""
    model = tiny.model()
    model.get_input_embeddings().weight.data[tiny.tokenizer().encode("~")] = math.nan
    model.save_pretrained(tiny.model_folder(folder / "model"))
    rows = list(tiny.conversations(16))
    for line in lines:
        rows[line - 1]["messages"][0]["content"] += "~"
    tiny.write_jsonl(folder / "train.jsonl", rows)


def refuse_capture(only_rank, rank):
    """The plan asks for CUDA graphs, which one of the processes then cannot record."""

    def record(*_):
        if rank == only_rank:
            raise NotCapturableError("the host waits for the GPU at rope.py:1")
        return "graphs that must not be used"

    plan_memory = assemble.plan_memory
    assemble.plan_memory = lambda *args, **kwargs: replace(plan_memory(*args, **kwargs), cuda_graphs=(Shape(64, 64),))
    learner.Graphs = record


def require_mapped_weights(rank):
    """Fails unless every weight but an adapter's still lies in its file when the model is sharded."""
    from areno.trainer.distributed import parallel

    def shard(scorer, devices, original=parallel.shard):
        files = [line for line in Path("/proc/self/maps").read_text().splitlines() if line.endswith(".safetensors")]
        spans = [range(*(int(end, 16) for end in line.split()[0].split("-"))) for line in files]
        for name, weight in scorer.named_parameters():
            assert "lora_" in name or any(weight.data_ptr() in span for span in spans), name
        original(scorer, devices)

    parallel.shard = shard
