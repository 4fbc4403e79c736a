"""bfloat16 storage, 8-bit moments and Muon: against torch's optimisers, and through whole runs."""

import copy
import json
import math
import shutil

import pytest
import torch
from safetensors.torch import load_file

import areno
from areno.errors import InputError
from areno.recipe import load_recipe
from areno.recipe.schema import Train
from areno.trainer.optim import OPTIMIZERS, compact, projection_weights
from areno.trainer.optim.guard import GuardedOptimizer
from areno.trainer.reopen import result_of
from tests import tiny
from tests.trainer.runs import finish, record, weights


def distance(first, second):
    return math.hypot(*((first[name].double().cpu() - second[name].double().cpu()).norm() for name in first))


def all_weights(folder, name, **train):
    train = {"lr": 1e-4, "save_every": 2, "storage": "bfloat16"} | train
    return tiny.recipe(folder, model={"dtype": "bfloat16"}, lora=False, train=train, output=str(folder / name))


def without_its_end(run):
    shutil.rmtree(run / "final")
    shutil.rmtree(run / "checkpoints" / "step-4", ignore_errors=True)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_it_follows_torch_and_skips_what_is_not_finite(name, device):
    model = tiny.model().to(device, torch.bfloat16)
    truth, first = copy.deepcopy(model).float(), copy.deepcopy(model.state_dict())
    guard = GuardedOptimizer(model, Train(optimizer=name, weight_decay=0.1), torch.bfloat16)
    blocks = [weight for key, weight in truth.named_parameters() if "_proj" in key]
    tables = [truth.lm_head.weight, truth.model.embed_tokens.weight]
    norms = {"params": [weight for weight in truth.parameters() if weight.ndim == 1], "weight_decay": 0}
    options, rest = {"lr": 0.1 if name == "sgd" else 1e-3, "weight_decay": 0.1}, torch.optim.AdamW
    rest = torch.optim.SGD if name == "sgd" else rest
    plain = [rest([{"params": tables}, norms], **options), rest(blocks, **options)]
    if name == "muon":
        plain[1] = torch.optim.Muon(blocks, adjust_lr_fn="match_rms_adamw", **options)

    for size in (5, math.inf, 0.001, math.nan, 2):
        for weight, other in zip(model.parameters(), truth.parameters(), strict=True):
            other.grad = weight.grad.copy_(size * torch.randn_like(weight)).float()
        guard.step(torch.ones((), device=device), lr=options["lr"])
        torch.nn.utils.clip_grad_norm_(truth.parameters(), 1.0)
        for optimizer in plain if math.isfinite(size) else []:
            optimizer.step()
    remainders = guard.remainders()
    ours = {key: areno.ops.update.exact(weight.detach(), remainders[weight]) for key, weight in guard.weights.items()}
    assert distance(ours, truth.state_dict()) < 0.03 * distance(first, truth.state_dict())


def test_muon_takes_each_expert_as_a_matrix():
    model = tiny.model("qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=8)
    stack = model.model.layers[0].mlp.experts.down_proj
    assert stack in projection_weights(model)
    matrices = torch.randn_like(stack) * torch.logspace(0, 3, 4)[:, None, None]
    assert (torch.linalg.svdvals(compact._orthogonalised(matrices).float()) - 1).abs().max() < 0.35


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_run_follows_float32_and_resumes_bit_for_bit(name, tmp_path):
    tiny.model_folder(tmp_path / "model", dtype="bfloat16")
    lr = 0.05 if name == "sgd" else 5e-4
    wide = areno.train(all_weights(tmp_path, "wide", optimizer=name.removesuffix("_8bit"), storage="float32", lr=lr))
    recipe = all_weights(tmp_path, "lean", optimizer=name, lr=lr)
    lean = areno.train(recipe)
    assert (record(wide)["storage"], record(lean)["storage"]) == ("float32", "bfloat16")
    (before, expected), (_, found) = (tiny.metrics(run, "eval_loss") for run in (wide, lean))
    assert before - found == pytest.approx(before - expected, rel=0.05)

    unbroken = weights(lean)
    without_its_end(lean)
    torch.testing.assert_close(weights(areno.train(recipe, resume=True)), unbroken, rtol=0, atol=0)


def test_a_checkpoint_opens_with_its_remainders(tmp_path):
    run = areno.train(all_weights(tmp_path, "run"))
    with result_of(run / "checkpoints" / "step-4") as result:
        torch.testing.assert_close(load_file(result.final / "model.safetensors"), weights(run), rtol=0, atol=0)


def test_a_run_that_names_no_storage_resumes_in_float32(tmp_path, monkeypatch):
    run = areno.train(all_weights(tmp_path, "run", storage="float32"))
    unbroken, stored = weights(run), record(run)
    monkeypatch.setattr("areno.trainer.assemble.chosen_storage", lambda *_: torch.bfloat16)  # as on a GPU
    del stored["storage"], stored["recipe"]["train"]["storage"]
    (run / "run.json").write_text(json.dumps(stored))
    without_its_end(run)
    torch.testing.assert_close(
        weights(areno.train(all_weights(tmp_path, "run", storage="auto"), resume=True)), unbroken, rtol=0, atol=0
    )


def test_sharded_8_bit_moments_resume_in_one_process(tmp_path):
    (file := tmp_path / "run.yaml").write_text(
        json.dumps(all_weights(tmp_path, "run", optimizer="adamw_8bit", lr=1e-3))
    )
    finish("train", file, "train.parallel=fsdp", ranks=2)
    sharded = weights(tmp_path / "run")
    without_its_end(tmp_path / "run")
    assert "stored in bfloat16" in finish("train", file, "--resume")
    assert distance(weights(tmp_path / "run"), sharded) < 0.05 * distance(sharded, tiny.model().state_dict())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train": {"storage": "bfloat16"}}, "goes with `lora: false`"),
        ({"train": {"optimizer": "muon", "parallel": "fsdp"}}, "muon needs whole matrices"),
    ],
)
def test_what_cannot_work_is_refused(changes, message):
    with pytest.raises(InputError, match=message):
        load_recipe({"model": "any", "data": "any"} | changes)
