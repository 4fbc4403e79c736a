"""areno replaces only what it wrote, and only for a run that starts."""

import json
import shutil
import signal
from functools import partial

import pytest

from tests import tiny
from tests.cli.shell import areno
from tests.trainer import faults
from tests.trainer.runs import Command, recipe_file, record


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".areno.lock")
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("claim")
    assert areno("train", recipe_file(folder, train={"steps": 2, "save_every": 2})).status == 0
    return folder / "run"


@pytest.fixture
def run(original, tmp_path):
    return shutil.copytree(original, tmp_path / "copy")


@pytest.mark.parametrize("text", ['{"name": "theirs"}', '{"format": 1, "status": "finished"}', "[]", ""])
@pytest.mark.parametrize("flags", [[], ["--overwrite"], ["--resume"]])
def test_another_tools_run_json_makes_no_run(original, tmp_path, text, flags):
    for name in ("checkpoints/step-1/weights", "final/model", "run.json"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    before = contents(tmp_path)
    status, _, err = areno("train", original / "recipe.yaml", f"output={tmp_path}", *flags)
    assert (status, contents(tmp_path)) == (2, before)
    assert "not a run of areno" in err
    assert "--overwrite" not in err


@pytest.mark.parametrize("name", ["final/model.gguf", "best/notes.txt", "checkpoints/step-2/notes.txt"])
def test_a_file_inside_what_would_be_replaced_stops_the_replacing(run, name):
    (run / name).write_text("mine")
    before = contents(run)
    status, _, err = areno("train", run / "recipe.yaml", "--overwrite")
    assert (status, contents(run)) == (2, before)
    assert name in err


def test_other_files_outlive_the_run(run):
    mine = ["notes.txt", "checkpoints/keep/weights", "cache/mine.bin", "tensorboard/mine.txt", ".lock"]
    for name in mine:
        (run / name).parent.mkdir(exist_ok=True)
        (run / name).write_text("mine")
    assert areno("train", run / "recipe.yaml", "train.steps=1", "--overwrite").status == 0
    assert sorted(name for name, content in contents(run).items() if content == b"mine") == sorted(mine)
    assert not list(run.rglob(".*-replaced")) and not (run / "checkpoints/step-2").exists()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (["method=grpo", "grpo.rewards={name: exact_match, field: nope}"], "'nope'"),
        (["method=grpo", "grpo.rewards=FILE:late", "grpo.max_new_tokens=2", "data.eval=null"], "ZeroDivisionError"),
        (["train.best=nope"], "no eval_nope"),
    ],
    ids=["data", "first step", "first evaluation"],
)
def test_a_run_that_cannot_start_leaves_the_old_one(run, tmp_path, changes, cause):
    (tmp_path / "reward.py").write_text("def late(completion, row):\n    return 1 / 0\n")
    before, changes = contents(run), [change.replace("FILE", str(tmp_path / "reward.py")) for change in changes]
    status, _, err = areno("train", run / "recipe.yaml", *changes, "--overwrite")
    assert (status, contents(run)) == (2, before)
    assert cause in err


@pytest.mark.parametrize("operation", [4, 12, 24])
def test_a_kill_before_the_first_step_loses_no_run(original, run, operation):
    before, kill = contents(run), partial(faults.kill_at_file_operation, operation, run)
    assert Command("train", run / "recipe.yaml", "--overwrite", prepare=kill).wait()[0] == -signal.SIGKILL
    assert "already finished" in areno("train", original / "recipe.yaml", f"output={run}", "--resume").err
    assert {name: content for name, content in contents(run).items() if ".partial" not in name} == before


def test_a_copys_recipe_trains_the_copy(original, run):
    before = contents(original)
    assert areno("train", run / "recipe.yaml", "train.steps=1", "--overwrite").status == 0
    assert (contents(original), len(tiny.metrics(run))) == (before, 1)
    assert record(run)["id"] != json.loads(before["run.json"])["id"]


@pytest.mark.parametrize("command", ["report", "export"])
def test_a_full_disk_is_named_and_leaves_nothing_half_written(run, command):
    to, before = run / ("report.html" if command == "report" else "merged"), contents(run)
    status, printed = Command(command, run, "--to", to, prepare=faults.fill_disk).wait()
    assert (status, contents(run)) == (1, before)
    assert "cannot write" in printed
    assert "Traceback" not in printed


def test_a_report_replaces_only_a_report(run, tmp_path):
    (page := tmp_path / "index.html").write_text("<title>mine</title>")
    assert (areno("report", run, "--to", page).status, page.read_text()) == (2, "<title>mine</title>")
    assert areno("report", run, "--to", page / "inside.html").status == 2
    assert areno("report", run).status == 0


def test_a_run_in_the_datas_folder_is_not_read_as_data(original, tmp_path):
    tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.conversations(8))
    arguments = ["train", original / "recipe.yaml", f"data.train={tmp_path}", "train.steps=1", "--overwrite"]
    for output in (tmp_path / "runs/a", tmp_path, tmp_path):
        assert areno(*arguments, f"output={output}").status == 0
        assert record(output)["data"]["train"]["rows"] == 8
        assert not record(output)["data"]["train"]["dropped"]
