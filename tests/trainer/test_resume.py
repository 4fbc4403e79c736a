"""A run is never lost: real processes are killed, signalled and refused their disk, and then resumed."""

import json
import shutil
import signal
import time
from functools import partial
from pathlib import Path

import pytest
import torch

from tests import tiny
from tests.cli.shell import areno
from tests.trainer import faults
from tests.trainer.runs import Command, assert_identical, finish, history, recipe_file, record, weights

# Dropout, an epoch's end and a short last batch all fall after the first checkpoint.
SECTIONS = {"lora": {"dropout": 0.1}, "train": {"steps": 6, "batch_size": 7, "save_every": 2, "eval_every": 2}}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("resume")
    finish("train", recipe_file(folder, "unbroken", **SECTIONS))
    return folder / "unbroken"


@pytest.fixture
def case(unbroken, tmp_path):
    """A recipe like the unbroken run's, and its run folder."""
    return recipe_file(unbroken.parent, tmp_path.name, **SECTIONS), unbroken.parent / tmp_path.name


@pytest.fixture
def stopped(case, unbroken):
    """The same, as if killed just before the end."""
    shutil.copytree(unbroken, case[1], ignore=shutil.ignore_patterns("final"))
    return case


def test_keep_prunes_old_checkpoints(unbroken):
    assert sorted(path.name for path in (unbroken / "checkpoints").iterdir()) == ["step-4", "step-6"]


@pytest.mark.parametrize("operation", range(2, 60, 4))
def test_kill_at_any_moment_then_resume(case, unbroken, operation):
    recipe, run = case
    status, printed = Command("train", recipe, prepare=partial(faults.kill_at_file_operation, operation, run)).wait()
    assert status == -signal.SIGKILL, printed
    finish("train", recipe, "--resume")
    assert_identical(run, unbroken)
    assert [line["step"] for line in history(run) if "loss" in line] == [1, 2, 3, 4, 5, 6]
    assert not list(run.rglob("*.partial"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_exits(case, unbroken, number):
    recipe, run = case
    status, printed = Command("train", recipe, prepare=partial(faults.signal_after_step, 3, number)).wait()
    assert (status, record(run)["status"]) == (1, "stopped")
    assert "stopped after step 3 of 6" in printed
    assert "Traceback" not in printed
    assert "resuming after step 3" in finish("train", recipe, "--resume")
    assert_identical(run, unbroken)


@pytest.mark.parametrize(("step", "save_every", "intact"), [(3, 2, "step-2"), (5, 4, "step-4")], ids=["step", "final"])
def test_a_full_disk_leaves_the_checkpoint_before(case, unbroken, step, save_every, intact):
    recipe, run = case
    full = partial(faults.fill_disk_after_step, step)
    status, printed = Command("train", recipe, f"train.save_every={save_every}", prepare=full).wait()
    assert status == 1
    assert "cannot write" in printed
    assert f"{intact} is intact" in printed
    assert "Traceback" not in printed
    assert not list(run.rglob("*.partial"))
    finish("train", recipe, "--resume")
    assert_identical(run, unbroken)


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-5] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("tensors-0.safetensors", flip_a_bit),
        ("tensors-0.safetensors", Path.unlink),
        ("manifest.json", lambda path: path.write_text(path.read_text()[:20])),
    ],
    ids=["bit", "gone", "cut"],
)
def test_a_damaged_checkpoint_is_passed_over(stopped, unbroken, file, damage):
    recipe, run = stopped
    damage(run / "checkpoints/step-6" / file)
    printed = finish("train", recipe, "--resume")
    assert "step-6 is damaged" in printed
    assert "resuming after step 4" in printed
    assert_identical(run, unbroken)


def test_without_a_usable_checkpoint_nothing_is_touched(stopped, unbroken):
    recipe, run = stopped
    for file in run.glob("checkpoints/*/*.safetensors"):
        flip_a_bit(file)
    status, _, err = areno("train", recipe, "--resume")
    assert status == 2
    assert "no checkpoint is usable" in err
    assert history(run) == history(unbroken)


def test_a_changed_recipe_is_named(stopped):
    recipe, run = stopped
    status, _, err = areno("train", recipe, "train.lr=0.5", "lora.rank=2", "train.keep=5", "--resume")
    assert status == 2
    assert "train.lr was 0.01 and is now 0.5" in err
    assert "lora.rank was 4 and is now 2" in err

    own = run / "recipe.yaml"
    own.write_text(own.read_text().replace("seed: 0", "seed: 1"))
    assert "train.seed was 0 and is now 1" in areno("train", own, "--resume").err


def test_changed_data_is_named_and_moved_data_is_not_changed(stopped, tmp_path):
    recipe, _ = stopped
    rows = list(tiny.conversations(24))
    moved = tiny.write_jsonl(tmp_path / "moved.jsonl", rows[:-1])
    status, _, err = areno("train", recipe, f"data.train={moved}", "--resume")
    assert status == 2
    assert "train.rows was 24 and is now 23" in err

    tiny.write_jsonl(moved, rows[::-1])
    assert "data or the tokenizer has changed" in areno("train", recipe, f"data.train={moved}", "--resume").err
    tiny.write_jsonl(moved, rows)
    assert areno("train", recipe, f"data.train={moved}", "--resume").status == 0


def test_a_changed_base_model_is_named(tmp_path):
    recipe = recipe_file(tmp_path, train={"save_every": 2})
    assert areno("train", recipe).status == 0
    shutil.rmtree(tmp_path / "run/final")
    tiny.model_folder(tmp_path / "model", initializer_range=0.05)
    status, _, err = areno("train", recipe, "--resume")
    assert status == 2
    assert "frozen weights" in err


def test_a_run_is_replaced_only_when_asked_and_only_by_one_that_starts(tmp_path):
    recipe, run = recipe_file(tmp_path, train={"save_every": 4}), tmp_path / "run"
    assert areno("train", recipe).status == 0
    first = weights(run)
    (run / "notes.txt").write_text("mine")

    assert "already holds a run" in areno("train", recipe).err
    assert "already finished" in areno("train", recipe, "--resume").err
    assert "no layer 'q_prj'" in areno("train", recipe, "lora.targets=[q_prj]", "--overwrite").err
    assert "would delete" in areno("train", recipe, f"model.adapter={run / 'final'}", "--overwrite").err
    torch.testing.assert_close(weights(run), first, rtol=0, atol=0)

    assert areno("train", recipe, "train.steps=1", "--overwrite").status == 0
    assert len(tiny.metrics(run)) == 1
    assert not (run / "checkpoints").exists()
    assert (run / "notes.txt").read_text() == "mine"


def test_files_that_are_no_run_are_never_replaced(tmp_path):
    recipe = recipe_file(tmp_path).rename(tmp_path / "recipe.yaml")
    before = recipe.read_text()
    assert areno("train", recipe, f"output={tmp_path}", "--overwrite").status == 2
    assert recipe.read_text() == before


def test_two_processes_cannot_write_one_run(case, tmp_path):
    recipe, _ = case
    first = Command("train", recipe, prepare=partial(faults.hang_after_step, 1, tmp_path / "training"))
    try:
        while not (tmp_path / "training").exists() and first.processes[0].is_alive():
            time.sleep(0.05)
        status, _, err = areno("train", recipe, "--overwrite")
    finally:
        first.processes[0].kill()
        first.wait()
    assert status == 2
    assert "another process is training" in err


def test_a_later_format_is_refused(stopped):
    recipe, run = stopped
    (run / "run.json").write_text(json.dumps(record(run) | {"format": 99}))
    assert "Upgrade areno" in areno("train", recipe, "--resume").err
