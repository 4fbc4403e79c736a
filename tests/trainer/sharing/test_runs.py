"""Sharing changes the work of a run, and nothing else."""

import json
import shutil

import pytest
from torch.distributed.fsdp import FSDPModule

import areno
from areno.errors import InputError
from areno.models.conformance import tiny_model
from areno.ops.attention import reference
from areno.recipe import load_recipe
from areno.trainer import memory, sharing
from tests import tiny
from tests.cli.shell import areno as shell
from tests.data.styles import TEMPLATES
from tests.objectives import runs as methods
from tests.trainer import runs

SYSTEM = {"role": "system", "content": " ".join(tiny.WORDS * 12)}
SGD = methods.SGD | {"steps": 2, "lr": 0.02}


def with_a_system_prompt(folder):
    for name, count in [("train.jsonl", 12), ("eval.jsonl", 3)]:
        tiny.write_jsonl(folder / name, ({"messages": [SYSTEM, *row["messages"]]} for row in tiny.conversations(count)))


def sft_recipe(folder, **sections):
    with_a_system_prompt(folder)
    return tiny.recipe(folder, **sections)


def shared_and_not(recipe):
    engine, output = recipe.get("engine", {}), recipe["output"]
    return [
        areno.train(recipe | {"engine": engine | {"share_prefixes": wish}, "output": f"{output}-{wish}"})
        for wish in (True, False)
    ]


def assert_same_training(shared, plain):
    for metric in ("loss", "eval_loss", "grad_norm", "margin", "kl", "tokens"):
        assert tiny.metrics(shared, metric) == pytest.approx(tiny.metrics(plain, metric), rel=1e-4, abs=1e-5)
    methods.assert_same_weights(runs.weights(shared), runs.weights(plain))
    assert sum(tiny.metrics(shared, "computed_tokens")) < sum(tiny.metrics(plain, "computed_tokens"))
    assert tiny.metrics(plain, "computed_tokens") == tiny.metrics(plain, "tokens")


@pytest.mark.parametrize(
    ("make", "sections"),
    [
        (sft_recipe, {"data": {"train_on": "all"}, "lora": False}),
        (methods.dpo_recipe, {}),
        (methods.kto_recipe, {}),
        (methods.grpo_recipe, {"grpo": {"kl": 0.5, "iterations": 2}}),
        (methods.distill_recipe, {}),
    ],
    ids=["sft", "dpo", "kto", "grpo", "distill"],
)
def test_every_method_trains_as_it_does_without(tmp_path, make, sections):
    assert_same_training(*shared_and_not(make(tmp_path, train=SGD, **sections)))


def test_turns_whose_reasoning_is_dropped_share_their_history(tmp_path):
    def turn(word):
        answer = {"role": "assistant", "reasoning_content": f"{word} " * 3, "content": word}
        return [{"role": "user", "content": f"{word} " * 9}, answer]

    tiny.model_folder(tmp_path / "model", chat_template=TEMPLATES["reasoning"])
    tiny.write_jsonl(tmp_path / "train.jsonl", [{"messages": [own for word in tiny.WORDS[:6] for own in turn(word)]}])
    shared, plain = shared_and_not(tiny.recipe(tmp_path, train=SGD, data={"eval": None}))
    assert_same_training(shared, plain)
    assert tiny.metrics(shared, "computed_tokens")[0] < 0.6 * tiny.metrics(shared, "tokens")[0]


def test_auto_shares_a_long_prefix_and_resumes_exactly(tmp_path):
    recipe = sft_recipe(tmp_path, train={"steps": 2, "save_every": 1}, lora={"dropout": 0.1})
    run = areno.train(recipe)
    for tokens, computed in zip(tiny.metrics(run, "tokens"), tiny.metrics(run, "computed_tokens"), strict=True):
        assert tokens - computed >= 3 * len(SYSTEM["content"].split())
    whole = shutil.copytree(run, tmp_path / "whole")
    for later in (run / "final", run / "checkpoints/step-2"):
        shutil.rmtree(later)
    runs.assert_identical(areno.train(recipe, resume=True), whole)


def test_auto_leaves_a_templates_opening_alone(tmp_path, monkeypatch):
    monkeypatch.delattr(sharing, "sharing_fault")
    run = areno.train(tiny.recipe(tmp_path, train={"steps": 1}))
    assert runs.record(run)["plan"]["sharing"] is None


def test_a_run_from_before_sharing_resumes_without(tmp_path):
    recipe = sft_recipe(tmp_path, train={"steps": 2, "save_every": 1})
    run = areno.train(recipe | {"engine": {"share_prefixes": False}})
    whole, record = shutil.copytree(run, tmp_path / "whole"), runs.record(run)
    for later in (run / "final", run / "checkpoints/step-2"):
        shutil.rmtree(later)
    del record["plan"]["sharing"], record["recipe"]["engine"]["share_prefixes"]
    (run / "run.json").write_text(json.dumps(record))
    runs.assert_identical(areno.train(recipe, resume=True), whole)


def break_the_branches(rank=0):
    """Halfway through a backward pass, as a kernel would that does not compile."""
    along_branches = reference._along_branches

    def fail(gradient):
        raise OSError("ptxas:\nout of registers")

    def broken(*arguments):
        out = along_branches(*arguments)
        out.register_hook(fail)
        return out

    reference._along_branches = broken


def fail_the_second_probe(rank):
    if rank == 1:
        sharing.sharing_fault = lambda *_: "a branch is off"


@pytest.mark.parametrize(("cause", "reason"), [("rope", "over 140 tokens"), ("kernel", "OSError: out of registers")])
def test_where_a_model_cannot_share_auto_says_so_and_true_refuses(tmp_path, monkeypatch, caplog, cause, reason):
    if cause == "rope":
        rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
        tiny.model_folder(tmp_path / "model", rope_parameters=rope, max_position_embeddings=140)
    else:
        monkeypatch.setenv("ARENO_BACKEND", "torch")
        monkeypatch.setattr(reference, "_along_branches", reference._along_branches)
        break_the_branches()
    recipe = sft_recipe(tmp_path, train={"steps": 1})
    with pytest.raises(InputError, match=f"engine.share_prefixes.*{reason}"):
        areno.train(recipe | {"engine": {"share_prefixes": True}})
    run = areno.train(recipe)
    assert "computed again" in caplog.text and reason in caplog.text
    assert tiny.metrics(run, "computed_tokens") == tiny.metrics(run, "tokens")


@pytest.fixture(scope="module")
def on_one_device(tmp_path_factory):
    return areno.train(sft_recipe(tmp_path_factory.mktemp("plain"), train=SGD, engine={"share_prefixes": False}))


def test_two_devices_each_compute_the_trunk(tmp_path, on_one_device):
    with_a_system_prompt(tmp_path)
    runs.finish("train", runs.recipe_file(tmp_path, train=SGD | {"parallel": "fsdp"}), ranks=2)
    assert_same_training(tmp_path / "run", on_one_device)
    saved = tiny.metrics(on_one_device, "tokens")[0] - tiny.metrics(tmp_path / "run", "computed_tokens")[0]
    assert saved // len(tiny.tokenizer().apply_chat_template([SYSTEM]).input_ids) == 2


@pytest.mark.parametrize(("parallel", "fault"), [("ddp", fail_the_second_probe), ("fsdp", break_the_branches)])
def test_two_devices_go_on_without_sharing_together(tmp_path, parallel, fault, on_one_device):
    if parallel == "fsdp" and not hasattr(FSDPModule, "reset_iter_state"):
        pytest.skip("in this torch, FSDP cannot go on after an error")
    with_a_system_prompt(tmp_path)
    path = runs.recipe_file(tmp_path, train=SGD | {"parallel": parallel})
    assert "computed again" in runs.finish("train", path, ranks=2, prepare=fault)
    runs.assert_same_result(tmp_path / "run", on_one_device)


def test_images_rule_sharing_out(tmp_path):
    recipe = tiny.recipe(tmp_path)
    assert "images" in sharing.ruled_out(load_recipe(recipe), has_images=True)
    with pytest.raises(InputError, match=r"share_prefixes: true .* images"):
        sharing.ruled_out(load_recipe(recipe | {"engine": {"share_prefixes": True}}), has_images=True)


def test_the_plan_holds_a_long_trunk_with_its_branches_and_counts_it_once(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "MOST_TOKENS", dict.fromkeys(["cpu", "cuda"], 64))
    prompt, words = " ".join(tiny.WORDS * 12), tiny.WORDS
    pairs = [{"prompt": prompt, "chosen": words[i], "rejected": f"{words[i + 1]} " * 20} for i in range(4)]
    tiny.write_jsonl(tmp_path / "train.jsonl", pairs)
    run = areno.train(tiny.recipe(tmp_path, method="dpo", train={"steps": 1}, data={"eval": None}))
    assert tiny.metrics(run, "computed_tokens")[0] < 2 * len(prompt.split())
    assert runs.record(run)["plan"]["micro_batch_tokens"] < tiny.metrics(run, "tokens")[0] / 2


def test_check_gives_the_share_that_a_run_saves(tmp_path):
    with_a_system_prompt(tmp_path)
    path = runs.recipe_file(tmp_path, train={"steps": 3})
    run = areno.train(path)
    share = 1 - sum(tiny.metrics(run, "computed_tokens")) / sum(tiny.metrics(run, "tokens"))
    assert f"{share:.0%} of a step's tokens repeat a prefix of 64 or more, and are" in shell("check", path).out
    assert "too few for sharing to pay" in shell("check", path, "train.batch_size=1").out


@pytest.mark.gpu
@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("family", ["llama", "qwen3_5_text", "bamba", "lfm2"])
def test_cuda_graphs_replay_other_trees(tmp_path, family, checkpointing):
    tiny_model(family).save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    train = {"steps": 6, "lr": 1e-3, "checkpointing": checkpointing, "micro_batch_tokens": 512}
    recipe = sft_recipe(tmp_path, model={"dtype": "bfloat16"}, train=train, engine={"cuda_graphs": True})
    shared, plain = shared_and_not(recipe)
    assert runs.record(shared)["plan"]["cuda_graphs"] and runs.record(shared)["plan"]["sharing"]
    for metric, tolerance in [("loss", 3e-3), ("eval_loss", 3e-3), ("grad_norm", 3e-2)]:
        assert tiny.metrics(shared, metric) == pytest.approx(tiny.metrics(plain, metric), rel=tolerance)
    again = areno.train(recipe | {"engine": {"cuda_graphs": True, "share_prefixes": True}})
    runs.assert_identical(again, shared)
