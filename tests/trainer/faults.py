"""What can befall a training process. Those that take a `rank` are a `prepare` for `runs.Command`."""

import math
import os
import re
import resource
import signal
import sys
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

from areno import api
from areno.trainer import assemble, learner
from areno.trainer.graphs import NotCapturableError, Shape
from tests import tiny
from tests.trainer.runs import after_step

SMAPS = Path("/proc/self/smaps")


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
    after_step(step, partial(fill_disk, rank, 8000))


def fill_disk(rank, room=4000):
    sys.dont_write_bytecode = True  # Python before 3.12 would leave a cut-off file for all later imports to fail on
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))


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


def require_mapped_weights(scratch, rank):
    """Fails unless, until it is sharded, each weight but an adapter's lies unchanged in a file that all share."""
    from areno.trainer.distributed import parallel

    def shard(scorer, devices, original=parallel.shard):
        maps = re.findall(r"(?ms)^(\w+)-(\w+) \S+ \w+ \S+ (\d+).*?^Anonymous: +(\d+)", SMAPS.read_text())
        files = {range(int(start, 16), int(end, 16)): inode for start, end, inode, own in maps if own == "0" != inode}
        weights = {name: weight for name, weight in scorer.named_parameters() if "lora_" not in name}
        inodes = {name: files[span] for name, weight in weights.items() for span in files if weight.data_ptr() in span}
        assert inodes.keys() == weights.keys(), weights.keys() - inodes.keys()
        assert devices.each(lambda: inodes) == [inodes] * devices.count
        original(scorer, devices)

    tempfile.tempdir = str(scratch)
    if SMAPS.exists():
        parallel.shard = shard


def print_memory_taken_by_loading(rank):
    """What the process holds on its own, and not in a mapped file. The process ends there."""
    from areno.trainer.distributed import parallel

    def private_bytes():
        return 1024 * int(re.search(r"RssAnon:\s+(\d+)", SMAPS.with_name("status").read_text())[1])

    def load(*arguments, original=parallel.load_for_sharding):
        before, _model = private_bytes(), original(*arguments)
        print(f"loading took {private_bytes() - before}")
        sys.exit()

    parallel.load_for_sharding = load
