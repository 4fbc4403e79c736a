import json
from dataclasses import replace

import pytest

from areno.cli import first_recipe
from areno.recipe import load_recipe
from tests import tiny
from tests.cli.shell import areno


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.model_folder(tmp_path / "model")
    tiny.write_jsonl(tmp_path / "my #1: chats.jsonl", tiny.conversations(30))


def test_the_recipe_finds_its_files_from_another_folder_and_trains(tmp_path):
    assert areno("init", "model", "my #1: chats.jsonl", "--to", "recipes/first.yaml").status == 0
    recipe = load_recipe("recipes/first.yaml")
    assert (recipe.model.name, recipe.data.train[0].path) == (f"{tmp_path}/model", f"{tmp_path}/my #1: chats.jsonl")
    assert (recipe.method, recipe.data.eval, recipe.data.max_length) == ("sft", 0.1, 512)
    assert areno("train", "recipes/first.yaml", "train.steps=1", "train.samples=0").status == 0
    assert len(tiny.metrics("runs/first")) == 1


def test_pairs_choose_dpo_and_long_rows_a_longer_limit():
    tiny.write_jsonl("pairs.jsonl", [{"prompt": "Q" * 600, "chosen": "A", "rejected": "B"}])
    assert areno("init", "model", "pairs.jsonl").status == 0
    recipe = load_recipe("recipe.yaml")
    assert (recipe.method, recipe.data.eval, recipe.data.max_length, recipe.train.lr) == ("dpo", None, 1024, 2e-5)


def test_unknown_columns_are_named_by_an_option(tmp_path):
    (tmp_path / "a.csv").write_text("Die Frage;Antwort\nWas?;Das.\n")
    status, _, err = areno("init", "model", "a.csv")
    assert (status, "--column prompt=" in err, (tmp_path / "recipe.yaml").exists()) == (2, True, False)
    assert areno("init", "model", "a.csv", "--column", "prompt=Die Frage", "--column", "response=Antwort").status == 0
    assert areno("check", "recipe.yaml").status == 0


def test_a_model_too_large_for_the_gpu_is_quantized(monkeypatch):
    estimate = first_recipe.estimate_run
    monkeypatch.setattr(
        first_recipe, "estimate_run", lambda *given: replace(estimate(*given), device="GPU", available=1)
    )
    assert areno("init", "model", "*.jsonl").status == 0
    assert load_recipe("recipe.yaml").model.quantize == "nf4"


def test_a_recipe_is_not_overwritten_unasked(tmp_path):
    (tmp_path / "recipe.yaml").write_text("mine")
    assert areno("init", "model", "*.jsonl").status == 2
    assert (tmp_path / "recipe.yaml").read_text() == "mine"
    assert areno("init", "model", "*.jsonl", "--overwrite").status == 0
    assert areno("init", "model", "*.jsonl", "--overwrite").status == 0
    assert [file.read_text() for file in tmp_path.glob("recipe.yaml.*")] == ["mine"]


@pytest.mark.parametrize("to", ["d.jsonl", "link.yaml", "model/config.json"])
def test_overwrite_replaces_nothing_but_a_recipe(tmp_path, to):
    (tmp_path / "link.yaml").symlink_to(tiny.write_jsonl(tmp_path / "d.jsonl", tiny.conversations()))
    before = (tmp_path / to).read_bytes()
    status, _, err = areno("init", "model", "d.jsonl", "--to", to, "--overwrite")
    assert (status, "is no recipe" in err, (tmp_path / to).read_bytes()) == (2, True, before)


def test_the_documented_override_of_a_source_works_on_the_recipe():
    assert areno("init", "model", "*.jsonl").status == 0
    [source] = load_recipe("recipe.yaml", ["data.train.0.weight=2"]).data.train
    assert (source.weight, source.path) == (2, load_recipe("recipe.yaml").data.train[0].path)


def test_text_with_labels_becomes_a_classifier_with_an_accuracy(tmp_path):
    rows = [f"{kind} {word},{label}" for word in tiny.WORDS for kind, label in [("red", "stone"), ("blue", "river")]]
    (tmp_path / "a.csv").write_text("\n".join(["text,label", *rows]))
    (tmp_path / "b.csv").write_text("\n".join(["text,label", *rows[:3], "blue red,stone"]))  # the last label is wrong
    assert areno("init", "model", "a.csv").status == 0
    assert "⟦stone<|im_end|>⟧" in areno("check", "recipe.yaml").out
    settings = ["lora=false", "train.lr=5e-3", "train.steps=50", "train.samples=0", "data.eval=null"]
    assert areno("train", "recipe.yaml", *settings).status == 0
    scores = json.loads(areno("eval", "runs/a", "--data", "b.csv", "--json").out)
    assert (scores["base"]["accuracy"], scores["tuned"]["accuracy"]) == (0, 3 / 4)


def test_a_recipe_that_names_no_column_learns_the_text_and_says_so(tmp_path):
    (tmp_path / "a.csv").write_text("text,label\nred,warm\n")
    (tmp_path / "mine.yaml").write_text("model: model\ndata: a.csv\n")
    _, out, err = areno("check", "mine.yaml")
    assert "columns: {label: label}" in out + err
