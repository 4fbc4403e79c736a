"""best/, `train.patience`, checkpoints as results, and what an evaluation holds."""

import json
import shutil

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import areno
from areno.recipe import load_recipe
from areno.runs.best import Criterion
from tests import tiny
from tests.cli.shell import areno as shell
from tests.trainer.runs import assert_identical, finish, recipe_file, record, weights

TRAIN = {"steps": 10, "lr": 0.05, "schedule": "constant", "eval_every": 1, "save_every": 1, "keep": 10}


def overfitting(folder, **train):
    """The held-out answer shares only its start with the trained one, so its loss falls and then rises."""
    tiny.write_jsonl(folder / "train.jsonl", [{"prompt": "red", "response": "green blue stone"}])
    tiny.write_jsonl(folder / "eval.jsonl", [{"prompt": "red", "response": "green blue apple piano"}])
    return recipe_file(folder, train=TRAIN | train)


def scores(*arguments):
    status, out, err = shell("eval", *arguments, "--json")
    assert status == 0, err
    return json.loads(out)["tuned"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return areno.train(overfitting(tmp_path_factory.mktemp("best")))


@pytest.fixture
def best_step(run):
    losses = tiny.metrics(run, "eval_loss")
    assert 0 < losses.index(min(losses)) < len(losses) - 3
    return losses.index(min(losses))


def test_best_holds_the_weights_of_the_lowest_eval_loss(run, best_step):
    lowest = min(tiny.metrics(run, "eval_loss"))
    assert record(run)["best"] == {"metric": "eval_loss", "step": best_step, "value": lowest}
    ids = tiny.tokenizer().apply_chat_template(
        [{"role": "user", "content": "red"}], add_generation_prompt=True, return_dict=False
    )
    answer = tiny.tokenizer().encode("green blue apple piano<|im_end|>")
    plain = PeftModel.from_pretrained(tiny.model(), run / "best")
    loss = plain(torch.tensor([ids + answer]), labels=torch.tensor([[-100] * len(ids) + answer])).loss
    assert loss.item() == pytest.approx(lowest, rel=1e-4)
    assert scores(run / "best", "--answers", 0)["loss"] == pytest.approx(lowest, rel=1e-4)


def test_keeping_the_best_changes_nothing_that_is_learnt(tmp_path):
    sections = {"lora": {"dropout": 0.2}, "train": {"steps": 3, "eval_every": 1, "eval_answers": 1}}
    with_best = areno.train(recipe_file(tmp_path, "with", **sections))
    sections["train"] |= {"best": False, "eval_answers": 0}
    without = areno.train(recipe_file(tmp_path, "without", **sections))
    torch.testing.assert_close(weights(with_best), weights(without), rtol=0, atol=0)
    assert not (without / "best").exists()


def test_a_checkpoint_is_taken_wherever_a_run_is(run, best_step, tmp_path):
    checkpoint, losses = run / f"checkpoints/step-{best_step}", tiny.metrics(run, "eval_loss")
    assert scores(run / "checkpoints/step-9", "--answers", 0)["loss"] == pytest.approx(losses[9], rel=1e-4)
    assert shell("chat", checkpoint, "--prompt", "red", "--max-new-tokens", 2).status == 0
    assert shell("report", checkpoint, "--to", tmp_path / "page.html").status == 0
    torch.testing.assert_close(areno.load(checkpoint).state_dict(), areno.load(run / "best").state_dict())

    assert shell("export", checkpoint, "--to", tmp_path / "adapter", "--format", "adapter").status == 0
    exported, best = (load_file(path / "adapter_model.safetensors") for path in (tmp_path / "adapter", run / "best"))
    torch.testing.assert_close(exported, best, rtol=0, atol=0)
    assert f"{losses[best_step]:.4g} after" in (tmp_path / "adapter/README.md").read_text()


def test_a_checkpoint_of_all_weights_exports_as_final_does(tmp_path):
    run = areno.train(recipe_file(tmp_path, lora=False, train={"steps": 2, "save_every": 2}))
    assert shell("export", run / "checkpoints/step-2", "--to", tmp_path / "merged").status == 0
    exported, final = (AutoModelForCausalLM.from_pretrained(path) for path in (tmp_path / "merged", run / "final"))
    torch.testing.assert_close(exported.state_dict(), final.state_dict(), rtol=0, atol=0)


def test_patience_ends_the_run_at_the_same_step_also_after_a_resume(best_step, tmp_path):
    recipe = overfitting(tmp_path, patience=2)
    run = areno.train(recipe)
    assert (record(run)["status"], record(run)["steps_done"]) == ("finished", best_step + 2)
    for lost in ([2], [1, 2]):
        ignored = shutil.ignore_patterns("final", *(f"step-{best_step + later}" for later in lost))
        killed = shutil.copytree(run, tmp_path / f"killed-{len(lost)}", ignore=ignored)
        areno.train(killed / "recipe.yaml", resume=True)
        assert_identical(killed, run)
        assert record(killed)["best"] == record(run)["best"]


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_several_devices_agree_on_the_best_and_on_the_end(run, best_step, tmp_path, parallel):
    finish("train", overfitting(tmp_path, patience=2, eval_answers=1, parallel=parallel), ranks=2)
    assert record(tmp_path / "run")["steps_done"] == best_step + 2
    ours, expected = (load_file(path / "best/adapter_model.safetensors") for path in (tmp_path / "run", run))
    torch.testing.assert_close(ours, expected, rtol=1e-3, atol=1e-4)


def test_each_source_has_the_loss_that_it_has_alone(tmp_path):
    files = [tiny.write_jsonl(tmp_path / f"{name}.jsonl", tiny.conversations(n, n)) for name, n in (("a", 2), ("b", 5))]
    run = areno.train(tiny.recipe(tmp_path, data={"eval": list(map(str, files))}, train={"steps": 1}))
    together = scores(run, "--answers", 0)
    for file in files:
        alone = pytest.approx(scores(run, "--data", file, "--answers", 0)["loss"], rel=1e-4)
        assert tiny.metrics(run, f"eval_loss/{file.name}")[-1] == alone
        assert together[f"loss/{file.name}"] == alone


def test_generated_answers_can_pick_the_best(tmp_path):
    for name in ("train.jsonl", "eval.jsonl"):
        tiny.write_jsonl(tmp_path / name, [{"prompt": "red", "response": "12"}, {"prompt": "blue", "response": "7"}])
    train = {"steps": 30, "eval_every": 15, "eval_answers": 2, "best": "exact_match"}
    run = areno.train(tiny.recipe(tmp_path, lora=False, train=train))
    shares = tiny.metrics(run, "eval_exact_match")
    assert (shares[0], shares[-1]) == (0, 1)
    assert record(run)["best"] == {"metric": "eval_exact_match", "step": 15 * shares.index(1), "value": 1}


@pytest.mark.parametrize(
    ("changes", "criterion"),
    [
        ([], ("eval_loss", -1)),
        (["method=grpo", "grpo.rewards=exact_match"], ("eval_reward", 1)),
        (["train.best=loss/a.jsonl"], ("eval_loss/a.jsonl", -1)),
        (["train.best=eval_accuracy"], ("eval_accuracy", 1)),
        (["train.best=-completion_tokens"], ("eval_completion_tokens", -1)),
    ],
)
def test_a_loss_is_best_when_lowest_and_a_score_when_highest(changes, criterion):
    assert Criterion.of(load_recipe({"model": "a/b", "data": {"train": "x.csv", "eval": 0.1}}, changes)) == criterion


@pytest.mark.parametrize("change", ["train.patience=2", "train.best=eval_loss", "train.eval_answers=4"])
def test_what_needs_evaluations_is_refused_without_them(change):
    with pytest.raises(areno.InputError, match="needs held-out rows"):
        load_recipe({"model": "a/b", "data": {"train": "x.csv", "eval": None}}, [change])
