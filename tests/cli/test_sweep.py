import os
import signal
from pathlib import Path

import pytest

from areno import InputError
from areno.recipe.grid import trials
from areno.trainer.distributed import launch
from tests import tiny
from tests.cli.shell import areno
from tests.evaluation.test_report import Page
from tests.trainer.runs import recipe_file, record

RECIPE = {"train": {"steps": 2}}


@pytest.fixture
def in_process(monkeypatch):
    """A process for each run would import torch again."""
    monkeypatch.setattr(launch, "launch", lambda count, arguments, signals: areno(*arguments).status)


def table(out):
    return [line.split() for line in out.strip().partition("\n\n")[0].splitlines()]


def test_runs_are_ranked_past_those_that_fail_and_are_not_trained_twice(tmp_path, in_process):
    arguments = [
        "sweep",
        recipe_file(tmp_path, **RECIPE),
        "train.lr=1e-4,1e-2",
        "lora.targets=[nope],[q_proj,v_proj],7.5",
    ]
    status, out, _ = areno(*arguments)
    runs = [next((tmp_path / "run").glob(f"*q_proj*train.lr={lr}*")) for lr in ("1e-2", "1e-4")]
    losses = [min(tiny.metrics(run, "eval_loss")) for run in runs]
    assert status == 1 and losses[0] < losses[1]
    assert [row[:5] for row in table(out)[1:3]] == [
        ["1", "1e-2", "[q_proj,v_proj]", f"{losses[0]:.4f}", "2"],
        ["2", "1e-4", "[q_proj,v_proj]", f"{losses[1]:.4f}", "2"],
    ]
    assert [row[-1] for row in table(out)[3:]] == ["failed", "refused"] * 2
    assert f"best    {runs[0] / 'best'}" in out
    assert Page(tmp_path / "run/sweep.html").after("Best", 2) == [f"Eval loss {x:.4g}, at step 2" for x in losses]

    ids, arguments[-1] = [record(run)["id"] for run in runs], "lora.targets=[q_proj,v_proj],[q_proj,v_proj],7.5"
    assert table(areno(*arguments).out)[1:3] == table(out)[1:3]
    assert [record(run)["id"] for run in runs] == ids
    areno(*arguments, "--overwrite")
    assert not {record(run)["id"] for run in runs} & set(ids)


def test_a_signal_stops_the_whole_sweep(tmp_path, monkeypatch):
    started = []

    def interrupted(count, arguments, signals):
        started.append(arguments)
        os.kill(os.getpid(), signal.SIGTERM)
        return 1

    monkeypatch.setattr(launch, "launch", interrupted)
    status, _, err = areno("sweep", recipe_file(tmp_path), "train.lr=1e-4,1e-2")
    assert (status, len(started)) == (1, 1)
    assert "stopped in run 1 of 2" in err


def test_a_run_has_a_process_of_its_own(tmp_path):
    recipe = recipe_file(tmp_path, data={"eval": None}, **RECIPE)
    status, out, err = areno("sweep", recipe, "train.lr=1e-2,-1")
    assert status == 1 and "without data.eval" in err
    assert table(out)[1][:3] == ["1", "1e-2", f"{tiny.metrics(tmp_path / 'run/train.lr=1e-2')[-1]:.4f}"]


def test_scores_on_other_rows_are_not_compared_in_silence(tmp_path, in_process):
    status, _, err = areno("sweep", recipe_file(tmp_path, train={"steps": 1}), "data.eval=0.1,0.3")
    assert status == 0 and "may not be comparable" in err


def test_each_combination_has_its_own_folder_under_output():
    grid = trials(
        "quickstart", ["model.name=a/b,a_b,../c", "model.revision='x,y',it's,z", "output=out", "train.seed=1"]
    )
    assert [trial.recipe.model.revision for trial in grid[:3]] == ["x,y", "it's", "z"]
    assert len({trial.folder for trial in grid}) == 9
    assert {trial.folder.parent.resolve() for trial in grid} == {Path("out").resolve()}


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["train.lr=1e-4"], "several values"),
        (["output=a,b"], "other than `output`"),
        (["train.lr=1e-4,", "3e-4"], "no space"),
        (["train.lr=1e-4,3e-4", "train.lr=1"], "twice"),
        (["train.rl=1e-4,3e-4"], "lr"),
        ([f"{key}={','.join(map(str, range(40)))}" for key in ("train.seed", "lora.rank")], "1,600 combinations"),
    ],
)
def test_a_wrong_grid_is_refused_before_anything_trains(overrides, cause):
    with pytest.raises(InputError, match=cause):
        trials("quickstart", overrides)
