"""`areno.train` from Python: rows in memory, rewards and callbacks."""

import functools
import json
import shutil

import datasets
import numpy as np
import pandas as pd
import pytest
import torch

import areno
from tests import tiny
from tests.cli.shell import areno as shell
from tests.objectives.runs import grpo_recipe
from tests.trainer.runs import assert_identical, history, record, weights

ROWS, HELD_OUT = list(tiny.conversations(24)), list(tiny.conversations(6, seed=1))


def without_data(folder, name="run", **sections):
    recipe = tiny.recipe(folder, output=str(folder / name), **sections)
    del recipe["data"]
    return recipe


@pytest.fixture(scope="module")
def from_files(tmp_path_factory):
    return areno.train(tiny.recipe(tmp_path_factory.mktemp("files")))


def through_parquet(rows):
    """Lists become numpy arrays."""
    return datasets.Dataset.from_list(rows).to_pandas()


@pytest.mark.parametrize("form", [list, iter, datasets.Dataset.from_list, pd.DataFrame, through_parquet])
def test_rows_in_memory_train_as_rows_in_a_file(from_files, tmp_path, form):
    assert_identical(areno.train(without_data(tmp_path), train_data=form(ROWS), eval_data=form(HELD_OUT)), from_files)


def test_such_a_run_resumes_evaluates_exports_and_repeats_without_python(from_files, tmp_path):
    run = areno.train(without_data(tmp_path, train={"save_every": 3}), train_data=ROWS, eval_data=HELD_OUT)
    for flag in ("--resume", "--overwrite", "--overwrite"):
        shutil.rmtree(run / "final")
        assert shell("train", run / "recipe.yaml", flag).status == 0
        assert_identical(run, from_files)
    scores = json.loads(shell("eval", run, "--json", "--answers", 0).out)
    assert scores["tuned"]["loss"] == pytest.approx(tiny.metrics(run, "eval_loss")[-1], rel=1e-4)
    assert shell("export", run, "--to", tmp_path / "merged").status == 0


def test_other_rows_neither_resume_a_run_nor_harm_it(tmp_path):
    recipe = without_data(tmp_path, train={"save_every": 3})
    run = areno.train(recipe, train_data=ROWS, eval_data=HELD_OUT)
    before = {file: file.read_bytes() for file in run.rglob("*") if file.is_file()}
    with pytest.raises(areno.InputError, match=r"train\.rows was 24 and is now 23"):
        areno.train(recipe, train_data=ROWS[1:], eval_data=HELD_OUT, resume=True)
    with pytest.raises(areno.InputError, match="train_data:1: no layout"):
        areno.train(recipe, train_data=[{"a": "x", "b": "y"}], overwrite=True)
    assert {file: file.read_bytes() for file in run.rglob("*") if file.is_file()} == before

    areno.train(recipe, train_data=ROWS[:2], overwrite=True)
    assert [len(file.read_text().splitlines()) for file in run.glob("saved_*")] == [2]


def test_the_recipes_other_data_keys_still_apply(tmp_path):
    frame = pd.DataFrame({"Frage": ["eins", "zwei", "drei", "vier"], "Antwort": pd.array([1, None, 3, 4], "Int64")})
    data = {"columns": {"prompt": "Frage", "response": "Antwort"}, "eval": 0.34}
    summary = record(areno.train(tiny.recipe(tmp_path, data=data, train={"steps": 1}), train_data=frame))["data"]
    assert (summary["train"]["rows"], summary["eval"]["rows"]) == (2, 1)
    assert summary["train"]["dropped"] == {"empty answer": {"count": 1, "first": ["train_data:2"]}}


@pytest.mark.parametrize(
    "row",
    [{"messages": [{"role": "boss", "content": "x"}]}, {"q": "x", "z": "y"}, "text", {"text": "\ud83d"}],
    ids=ascii,
)
def test_a_bad_row_gets_the_message_that_it_gets_in_a_file(tmp_path, row):
    file = tiny.write_jsonl(tmp_path / "bad.jsonl", [*ROWS[:2], row])
    with pytest.raises(areno.InputError) as in_file:
        areno.train(tiny.recipe(tmp_path, data={"eval": str(file)}))
    with pytest.raises(areno.InputError, match=r"^eval_data:3: ") as in_memory:
        areno.train(tiny.recipe(tmp_path), eval_data=[*ROWS[:2], row])
    assert str(in_memory.value) == str(in_file.value).replace(str(file), "eval_data")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"train_data": []}, "train_data: there are no rows"),
        ({"train_data": "rows.csv"}, "takes rows, not a name"),
        ({"train_data": {"prompt": ["a"], "response": ["b"]}}, "not a dict"),
        ({"train_data": datasets.DatasetDict()}, "one split of a data set, not a DatasetDict"),
        ({"train_data": [{"text": "a"}, {"text": object()}]}, "train_data:2: the row holds a value of type object"),
        ({"train_data": pd.DataFrame([["a", "b"]], columns=["text", "text"])}, "two columns are named 'text'"),
        ({"callbacks": ["print"]}, "callbacks: expected functions, got 'print'"),
        ({"rewards": [lambda completion, row: 1]}, "the method sft has no use for them"),
    ],
)
def test_mistakes_in_the_arguments_are_named_and_leave_no_run(tmp_path, arguments, message):
    with pytest.raises(areno.InputError, match=message):
        areno.train(tiny.recipe(tmp_path), **arguments)
    assert not (tmp_path / "run/run.json").exists()


def vowels(completion, row):
    return sum(letter in row["liked"] for letter in completion)


def test_a_function_rewards_as_it_does_from_a_file(tmp_path):
    recipe = grpo_recipe(tmp_path, train={"steps": 2, "save_every": 1})
    expected = areno.train(recipe)
    del recipe["grpo"]["rewards"]
    run = areno.train(recipe | {"output": tmp_path / "python"}, rewards=[vowels])
    assert_identical(run, expected)

    shutil.rmtree(run / "final")
    assert "Pass it to `areno.train`" in shell("train", run / "recipe.yaml", "--resume").err
    assert_identical(areno.train(run / "recipe.yaml", rewards=[vowels], resume=True), expected)
    status, out, err = shell("eval", run)
    assert (status, "reward" in out, "reward is left out" in err) == (0, False, True)


def test_functions_stand_beside_the_recipes_rewards_and_take_its_weights(tmp_path):
    def constant(completion, row, value):
        return value

    recipe = grpo_recipe(tmp_path, train={"steps": 1})
    recipe["grpo"]["rewards"] = [recipe["grpo"]["rewards"], {"name": "python:constant", "weight": 10}]
    rewards = [functools.partial(constant, value=3), lambda completion, row: 1, lambda completion, row: 2]
    step = history(areno.train(recipe, rewards=rewards))[1]
    assert (step["reward_constant"], step["reward_lambda"], step["reward_lambda_3"]) == (3, 1, 2)
    assert step["reward"] == pytest.approx(step["reward_vowels"] + 33)


def test_callbacks_get_every_record_and_cannot_change_it(from_files, tmp_path):
    heard = []
    run = areno.train(tiny.recipe(tmp_path), callbacks=[dict.clear, heard.append, len])
    assert heard == list(map(json.loads, (run / "metrics.jsonl").read_text().splitlines()))
    assert_identical(run, from_files)


@pytest.mark.parametrize(
    ("key", "settings"), [("loss", {}), ("loss", {"save_every": 2}), ("eval_loss", {"eval_every": 2})]
)
def test_true_finishes_the_run_with_the_weights_of_that_step(tmp_path, key, settings):
    settings = settings | {"schedule": "constant"}
    short = areno.train(tiny.recipe(tmp_path, train=settings | {"steps": 2}, output=tmp_path / "short"))
    recipe = tiny.recipe(tmp_path, train=settings | {"steps": 9})
    run = areno.train(recipe, callbacks=lambda record: np.bool_(key in record and record["step"] == 2))
    assert_identical(run, short)
    assert (record(run)["status"], record(run)["steps"], record(run)["steps_done"]) == ("finished", 9, 2)
    torch.testing.assert_close(weights(areno.train(recipe, resume=True)), weights(short), rtol=0, atol=0)


@pytest.mark.parametrize(("raised", "seen"), [(KeyError, KeyError), (ConnectionError, areno.RunStoppedError)])
def test_a_run_whose_callback_fails_can_be_resumed(from_files, tmp_path, raised, seen):
    def fail(record):
        if record["step"] == 3:
            raise raised("in the callback")

    recipe = tiny.recipe(tmp_path, train={"save_every": 2})
    with pytest.raises(seen, match="in the callback") as error:
        areno.train(recipe, callbacks=[fail])
    assert "cannot write" not in str(error.value)
    assert_identical(areno.train(recipe, resume=True), from_files)
