import json

import pytest

import areno
from areno.data import prepare
from areno.recipe import load_recipe
from tests import tiny
from tests.cli.shell import areno as shell
from tests.objectives import runs


def test_losses_and_gradients_equal_trls(tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    adapter = runs.trained_adapter(tmp_path)
    settings = {"beta": 0.2, "good_weight": 3.0, "bad_weight": 0.7}
    run = areno.train(runs.kto_recipe(tmp_path, model={"adapter": str(adapter)}, train=runs.TWO_STEPS, kto=settings))
    assert tiny.metrics(run, "kl")[1] > 0.01

    theirs = {"beta": 0.2, "desirable_weight": 3.0, "undesirable_weight": 0.7}
    trainer = trl.KTOTrainer(
        runs.stock_model(tmp_path / "model", adapter),
        args=trl.KTOConfig(str(tmp_path / "trl"), **runs.TWO_STEPS_IN_TRL, **theirs),
        train_dataset=datasets.Dataset.from_list(list(runs.judgements())),
        processing_class=tiny.tokenizer(runs.TEMPLATE),
    )
    runs.assert_same_training(run, trainer, adapter, {"loss": "loss", "kl": "kl"})


def table(folder, labels, header="prompt,completion,label"):
    lines = [f"{tiny.WORDS[number]},{'red' if number % 2 else 'blue'},{label}" for number, label in enumerate(labels)]
    (folder / "votes.csv").write_text("\n".join([header, *lines]))
    return str(folder / "votes.csv")


def test_a_table_trains_and_eval_scores_its_good_answers(tmp_path):
    file = table(tmp_path, ["0", "TRUE", "no", " Yes", "False"], "Prompt,Completion,Liked")
    data = {"train": file, "eval": file, "columns": {"label": "Liked"}}
    run = areno.train(
        tiny.recipe(tmp_path, method="kto", data=data, train={"samples": 3})
    )  # every other step has one row
    before, after = tiny.metrics(run, "eval_loss")
    assert before == pytest.approx(0.5, abs=1e-5) and after < 0.48 and tiny.metrics(run, "eval_accuracy")[-1] == 1
    assert [sample["reference"] for sample in json.loads((run / "samples.json").read_text())] == ["red", "red"]
    scores = json.loads(shell("eval", run, "--json").out)
    assert scores["answered"] == 2 and "exact_match" in scores["tuned"]
    assert scores["tuned"]["loss"] < scores["base"]["loss"]


def test_a_conversations_label_is_about_its_last_answer(tmp_path):
    turns = [{"role": role, "content": word} for role, word in zip(["user", "assistant"] * 2, tiny.WORDS, strict=False)]
    file = tiny.write_jsonl(tmp_path / "chats.jsonl", [{"messages": turns, "kto_tag": False}])
    (row,) = prepare(load_recipe({"model": "any", "method": "kto", "data": str(file)}), tiny.tokenizer()).train
    (sequence,) = row.sequences
    assert row.is_rejected and tiny.tokenizer().decode(sequence.ids[sequence.trained]) == "stone<|im_end|>"


@pytest.mark.parametrize(
    ("labels", "train", "message"),
    [
        (["true", "1"], {}, "needs both labels, but the training rows are 2 good and 0 bad answers"),
        (["false", "0"], {}, "0 good and 2 bad answers"),
        (["true", "maybe"], {}, r"votes\.csv:3: 'label': a label is true .* but this one is 'maybe'"),
        (["true", "-1"], {}, "this one is '-1'"),
        (["true", ""], {}, "this one is empty"),
        (["true", "false"], {"batch_size": 1}, "needs at least 2"),
    ],
)
def test_what_cannot_be_learnt_is_refused(tmp_path, labels, train, message):
    with pytest.raises(areno.InputError, match=message):
        areno.train(
            tiny.recipe(tmp_path, method="kto", data={"train": table(tmp_path, labels), "eval": None}, train=train)
        )


def test_init_chooses_kto_and_check_tells_of_imbalance_and_of_sft_on_bad_answers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    file = table(tmp_path, ["true"] * 3 + ["false"])
    assert shell("init", tiny.model_folder(tmp_path / "model"), file).status == 0
    status, out, err = shell("check", "recipe.yaml")
    assert status == 0 and "3 good and 1 bad answers" in out and "`kto.bad_weight: 3` would balance them" in err
    assert "labelled false, and trained on like any other" in shell("check", "recipe.yaml", "method=sft").out
