import json
import struct

import pytest

import areno
from tests import tiny
from tests.trainer.runs import record


def train(folder, **settings):
    return areno.train(tiny.recipe(folder, train=settings))


def test_tensorboard_gets_the_metrics(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    run = train(tmp_path, trackers=["tensorboard"])
    logged = events.EventAccumulator(str(run / "tensorboard")).Reload()
    for key in ("loss", "eval_loss"):
        assert [event.value for event in logged.Scalars(key)] == pytest.approx(tiny.metrics(run, key))


def wandb_records(file):
    """An offline run is a LevelDB log: blocks of 32 KiB, in which each piece of a record has a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, pieces = file.read_bytes(), 7, b""
    while at < len(content):
        size, kind = struct.unpack_from("<HB", content, at + 4)
        pieces, at = pieces + content[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):  # a whole record, or its last piece
            yield Record.FromString(pieces)
            pieces = b""
        if (rest := -at % 2**15) < 7:
            at += rest


def test_wandb_gets_the_metrics_and_the_recipe(tmp_path, monkeypatch):
    wandb = pytest.importorskip("wandb")
    settings = {"MODE": "offline", "ERROR_REPORTING": "false", "PROJECT": "tiny"}
    for name, value in (settings | {f"{kind}_DIR": str(tmp_path) for kind in ("CACHE", "CONFIG", "DATA")}).items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    try:
        run = train(tmp_path, trackers=["wandb"])
    finally:
        wandb.teardown()
    (file,) = run.glob("wandb/offline-run-*/*.wandb")
    records = list(wandb_records(file))

    def values(items):
        return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}

    steps = [values(one.history.item) for one in records if one.HasField("history")]
    assert [step["_step"] for step in steps] == [0, 1, 2, 3, 4]
    for key in ("loss", "eval_loss", "lr"):
        assert [step[key] for step in steps if key in step] == tiny.metrics(run, key)
    started = next(one.run for one in records if one.HasField("run"))
    assert (started.run_id, started.project, started.display_name) == (record(run)["id"], "tiny", "run")
    assert values(started.config.update)["train"] == record(run)["recipe"]["train"]
