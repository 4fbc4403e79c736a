"""Resuming and the number of processes change nothing in the methods that sample, or that have a reference."""

import json
import logging
import os
import subprocess
import sys

import pytest

import areno
from areno.trainer.distributed.launch import STORE
from areno.trainer.logging.journal import Journal
from tests import tiny
from tests.objectives import runs

CASES = [("dpo", True), ("dpo", False), ("kto", True), ("distill", False), ("grpo", True), ("grpo", False)]
TRAIN_EACH = "import areno, json, sys\nfor recipe in json.loads(sys.argv[1]): areno.train(recipe)"


def recipe(folder, method, lora, name, **train):
    """From a trained adapter or with all weights, where forgetting the start would show. Three rows are uneven."""
    folder = folder / f"{method}-{lora}"
    if not folder.exists():
        runs.trained_adapter(folder)
    sections = {"model": {"adapter": str(folder / "adapter")}} if lora else {"lora": False}
    sections |= {"train": runs.SGD | {"steps": 3, "batch_size": 3, "lr": 0.02} | train, "output": str(folder / name)}
    if method == "dpo":
        return runs.dpo_recipe(folder, dpo={"sft_weight": 0.1}, **sections)
    if method == "distill":
        return runs.distill_recipe(folder, {"on_policy": True, "max_new_tokens": 4}, **sections)
    if method == "kto":
        return runs.kto_recipe(folder, **sections)
    return runs.grpo_recipe(folder, grpo={"kl": 0.5, "iterations": 2, "group_size": 3}, **sections)


@pytest.mark.parametrize(("method", "lora"), CASES)
def test_a_resumed_run_is_exact(tmp_path, monkeypatch, caplog, method, lora):
    settings = {"optimizer": "adamw", "lr": 1e-3, "save_every": 2}
    whole = areno.train(recipe(tmp_path, method, lora, "whole", **settings))
    broken, add_step = recipe(tmp_path, method, lora, "broken", **settings), Journal.add_step

    def crash_in_step_3(self, step, *rest):
        if step == 3:
            raise SystemExit
        add_step(self, step, *rest)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Journal, "add_step", crash_in_step_3)
        areno.train(broken)
    caplog.set_level(logging.INFO, "areno")
    caplog.clear()
    resumed = areno.train(broken, resume=True)
    assert "resuming after step 2" in caplog.text and "with the starting policy" not in caplog.text

    for metric in ("loss", "eval_loss", "margin", "kl", "completions"):
        assert tiny.metrics(resumed, metric) == tiny.metrics(whole, metric)
    expected = runs.weights(whole)
    assert all(weight.equal(expected[name]) for name, weight in runs.weights(resumed).items())


def test_two_processes_give_the_result_of_one(tmp_path):
    modes = ("one", "ddp", "fsdp")
    recipes = {
        mode: [recipe(tmp_path, *case, mode, parallel="fsdp" if mode == "fsdp" else "ddp") for case in CASES]
        for mode in modes
    }

    def start(recipes, **variables):
        environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"} | variables
        return subprocess.Popen([sys.executable, "-c", TRAIN_EACH, json.dumps(recipes)], env=environment)

    pair = {STORE: str(tmp_path / "store"), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"}
    workers = [start(recipes["ddp"] + recipes["fsdp"], RANK=rank, LOCAL_RANK=rank, **pair) for rank in "01"]
    try:
        alone = [areno.train(one) for one in recipes["one"]]
        assert [worker.wait(timeout=600) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()

    for one in alone:
        for mode in modes[1:]:
            run = one.with_name(mode)
            assert json.loads((run / "run.json").read_text())["processes"] == 2
            assert tiny.metrics(run, "completions") == tiny.metrics(one, "completions")
            for metric in ("loss", "eval_loss", "grad_norm", "margin", "kl"):
                assert tiny.metrics(run, metric) == pytest.approx(tiny.metrics(one, metric), rel=1e-3, abs=1e-5)
            runs.assert_same_weights(runs.weights(run), runs.weights(one))
