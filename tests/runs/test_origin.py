"""A run finds its own place, its base model and its held-out rows, and knows when they are others."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from areno import InputError, load
from tests import tiny
from tests.cli.shell import areno
from tests.trainer.runs import recipe_file, weights


def scores(*arguments):
    status, out, err = areno("eval", *arguments, "--answers", 0, "--json")
    assert status == 0, err
    return json.loads(out)


@pytest.fixture
def run(tmp_path):
    (project := tmp_path / "project").mkdir()
    assert areno("train", recipe_file(project, data={"eval": 0.25}, train={"steps": 3, "save_every": 2})).status == 0
    return project / "run"


def test_a_renamed_project_scores_chats_exports_and_resumes(run, tmp_path):
    expected, trained = scores(run), weights(run)
    moved = run.parent.rename(tmp_path / "renamed") / "run"
    assert scores(moved) == expected
    assert areno("chat", moved, "--prompt", "red", "--max-new-tokens", 1).status == 0
    assert areno("export", moved, "--to", tmp_path / "merged").status == 0
    assert areno("export", moved, "--to", tmp_path / "adapter", "--format", "adapter").status == 0
    assert scores(tmp_path / "adapter", "--data", moved.parent / "eval.jsonl")["rows"] == 6

    shutil.rmtree(moved / "final")
    assert "resuming after step 2" in areno("train", moved / "recipe.yaml", "--resume").err
    torch.testing.assert_close(weights(moved), trained, rtol=0, atol=0)
    assert not run.parent.exists()


def test_a_run_alone_on_another_machine_is_told_where_its_base_is(run, tmp_path):
    expected, there = scores(run), tmp_path / "far/away"
    base, moved = shutil.move(run.parent / "model", tmp_path / "weights"), Path(shutil.move(run, there))
    rows = shutil.move(run.parent / "train.jsonl", tmp_path / "rows.jsonl")
    status, _, err = areno("eval", moved)
    assert status == 2 and "--base" in err
    assert scores(moved, "--base", base) == expected
    assert areno("export", moved, "--to", tmp_path / "merged", "--base", base).status == 0

    other = tiny.model_folder(tmp_path / "other", initializer_range=0.05)
    with pytest.raises(InputError, match="other weights"):
        load(moved, base=other)
    tiny.model().save_pretrained(other, max_shard_size="40KB")  # the same weights in other files
    (other / "model.safetensors").unlink(missing_ok=True)
    assert scores(moved, "--base", other) == expected

    shutil.rmtree(moved / "final")
    changes = [f"model.name={base}", f"data.train={rows}"]
    assert "resuming after step 2" in areno("train", moved / "recipe.yaml", *changes, "--resume").err
    assert scores(moved) == expected


def test_a_base_that_was_trained_again_is_noticed(tmp_path):
    first = recipe_file(tmp_path, "a", lora=False, train={"steps": 1})
    assert areno("train", first).status == 0
    on_top = {"model": {"name": str(tmp_path / "a/final")}, "train": {"steps": 1}}
    assert areno("train", recipe_file(tmp_path, "lora", **on_top)).status == 0
    assert areno("train", recipe_file(tmp_path, "full", lora=False, **on_top)).status == 0
    assert areno("train", first, "train.seed=1", "--overwrite").status == 0

    for command, *options in (["eval"], ["chat", "--prompt", "red"], ["export", "--to", tmp_path / "merged"]):
        status, _, err = areno(command, tmp_path / "lora", *options)
        assert status == 2 and "other weights" in err
    card = scores(tmp_path / "full")  # whose result needs no base
    assert "base" not in card
    assert areno("export", tmp_path / "full", "--to", tmp_path / "merged").status == 0
    torch.testing.assert_close(
        load_file(tmp_path / "merged/model.safetensors"), weights(tmp_path / "full"), rtol=0, atol=0
    )
    assert card["tuned"]["loss"] == pytest.approx(tiny.metrics(tmp_path / "full", "eval_loss")[-1], rel=1e-5)


def test_more_data_does_not_change_the_held_out_rows(run, tmp_path):
    expected = scores(run)
    assert expected["tuned"]["loss"] == pytest.approx(tiny.metrics(run, "eval_loss")[-1], rel=1e-5)
    tiny.write_jsonl(run.parent / "train.jsonl", tiny.conversations(27))
    assert scores(run) == expected
    status, _, err = areno("eval", shutil.copytree(run / "final", tmp_path / "copy"))
    assert status == 2 and "the data has changed" in err


def test_a_run_of_format_1_follows_its_project(tmp_path):
    run = shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "moved") / "run"
    loaded = load(run, device="cpu").state_dict()
    for name, weight in load_file(run / "final/adapter_model.safetensors").items():
        assert torch.equal(loaded[name.replace(".weight", ".default.weight")], weight)
    assert scores(run)["tuned"]["loss"] == pytest.approx(tiny.metrics(run, "eval_loss")[-1], rel=1e-4)


def test_a_run_of_format_1_is_warned_of_another_base(tmp_path):
    run = shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "moved") / "run"
    assert "other weights" not in areno("eval", run, "--answers", 0).err
    file = run.parent / "model/model.safetensors"
    save_file({name: 2 * weight for name, weight in load_file(file).items()}, file, {"format": "pt"})
    assert "other weights" in areno("eval", run, "--answers", 0).err


def test_a_run_that_began_with_other_default_targets_resumes_more_than_once(tmp_path):
    recipe = recipe_file(tmp_path, lora={"targets": ["q_proj"]}, train={"steps": 3, "save_every": 2})
    assert areno("train", recipe).status == 0
    run = tmp_path / "run"
    trained, old = weights(run), json.loads((run / "run.json").read_text())
    del old["model_class"]
    old["recipe"]["lora"]["targets"] = "auto"
    (run / "run.json").write_text(json.dumps(old))
    for _ in range(2):
        shutil.rmtree(run / "final")
        assert "resuming after step 2" in areno("train", recipe, "lora.targets=auto", "--resume").err
        torch.testing.assert_close(weights(run), trained, rtol=0, atol=0)
    assert load(run / "checkpoints/step-2").state_dict().keys() == load(run).state_dict().keys()
