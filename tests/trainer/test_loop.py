"""What a run computes, against stock transformers, PEFT and torch.optim."""

import math
import shutil
from functools import partial

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

import areno
from areno.data import load_tokenizer, prepare
from areno.errors import InputError, RunStoppedError
from areno.recipe import load_recipe
from areno.trainer import scorer
from areno.trainer.optim import guard
from tests import tiny
from tests.trainer.faults import poison
from tests.trainer.runs import assert_identical, assert_same_result, history, record, weights


def train(folder, name="run", **sections):
    return areno.train(tiny.recipe(folder, output=str(folder / name), **sections))


def data_of(run):
    recipe = load_recipe(run / "recipe.yaml")
    return prepare(recipe, load_tokenizer(recipe))


def stock_loss(model, rows):
    """The mean over trained tokens, a row at a time, by transformers' own loss."""
    total = 0
    for row in rows:
        ids, labels = (
            torch.tensor(x, device=model.device).long()[None] for x in (row.sequences[0].ids, row.sequences[0].labels)
        )
        total = total + model(input_ids=ids, labels=labels).loss * row.target_count
    return total / sum(row.target_count for row in rows)


def assert_loads_as_trained(model, run, rel=1e-5):
    with torch.no_grad():
        assert stock_loss(model, list(data_of(run).eval)).item() == pytest.approx(
            tiny.metrics(run, "eval_loss")[-1], rel=rel
        )


@pytest.mark.parametrize(
    ("settings", "kind"),
    [
        ({"lr": 1e-3}, torch.optim.AdamW),
        ({"lr": 1e-3, "min_lr": 4e-4, "betas": [0.5, 0.8]}, partial(torch.optim.AdamW, betas=(0.5, 0.8))),
        ({"lr": 0.1, "optimizer": "sgd"}, torch.optim.SGD),
    ],
)
def test_a_run_equals_a_loop_written_by_hand(tmp_path, settings, kind):
    peak, floor = settings["lr"], settings.get("min_lr", 0)
    rates = [peak / 2, peak, peak, (2 * peak + floor) / 3, (peak + 2 * floor) / 3]
    settings = settings | {"weight_decay": 0.1, "warmup": 2, "schedule": "linear", "shuffle": False}
    run = train(tmp_path, lora=False, train=settings | {"steps": 5, "batch_size": 10, "micro_batch_tokens": 100})

    model, rows = tiny.model(), list(data_of(run).train)
    groups = [
        {"params": [p for p in model.parameters() if p.ndim == n], "weight_decay": d} for n, d in [(2, 0.1), (1, 0)]
    ]
    update, expected = kind(groups), []
    for start, lr in zip([0, 10, 20, 0, 10], rates, strict=True):
        loss = stock_loss(model, rows[start : start + 10])
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for group in update.param_groups:
            group["lr"] = lr
        update.step()
        update.zero_grad()
        expected += [loss.item(), norm.item(), lr]

    found = [line[key] for line in history(run) if "loss" in line for key in ("loss", "grad_norm", "lr")]
    assert found == pytest.approx(expected, rel=1e-4)
    torch.testing.assert_close(weights(run), model.state_dict(), rtol=1e-4, atol=1e-5)
    assert_loads_as_trained(AutoModelForCausalLM.from_pretrained(run / "final"), run)


@pytest.fixture(scope="module")
def usual(tmp_path_factory):
    return train(tmp_path_factory.mktemp("usual"), train={"optimizer": "sgd", "lr": 0.3})


@pytest.mark.parametrize(
    ("change", "effect"),
    [
        ({"data": {"packing": False}}, {"packing": False}),
        ({"train": {"micro_batch_tokens": 1}}, {"micro_batch_tokens": 1}),
        ({"train": {"micro_batch_tokens": 70}, "data": {"packing": False}}, {"micro_batch_tokens": 70}),
        ({"train": {"checkpointing": True}}, {"recomputes": True}),
        # A CPU has nowhere to offload to.
        pytest.param({"train": {"checkpointing": "offload"}}, {"checkpointing": "offload"}, marks=pytest.mark.gpu),
        ({"engine": {"patch": False}}, {"fused": False}),
    ],
    ids=str,
)
def test_settings_of_speed_take_effect_and_do_not_change_the_result(usual, tmp_path, monkeypatch, change, effect):
    def score(model, *rest, original=scorer.score):
        recomputes.append(model.is_gradient_checkpointing)
        return original(model, *rest)

    recomputes = []
    monkeypatch.setattr(scorer, "score", score)
    run = train(tmp_path, **change | {"train": {"optimizer": "sgd", "lr": 0.3} | change.get("train", {})})
    facts = record(run)["plan"] | {"recomputes": recomputes[-1], "fused": bool(record(run)["patch"]["patched"])}
    assert facts.items() >= effect.items()
    assert_same_result(run, usual)


def test_the_run_folder(usual, tmp_path):
    lines = history(usual)
    assert [(line["step"], "eval_loss" in line) for line in lines] == [
        (0, True),
        *((n, False) for n in range(1, 5)),
        (4, True),
    ]
    assert lines[-1]["eval_loss"] < lines[0]["eval_loss"]
    assert min(tiny.metrics(usual, "tokens_per_second")) > 0
    assert record(usual).items() >= {"format": 1, "status": "finished", "data_hash": data_of(usual).hash}.items()
    assert record(usual)["patch"]["patched"]
    assert "<html" in (usual / "report.html").read_text()

    assert_loads_as_trained(PeftModel.from_pretrained(tiny.model(), usual / "final"), usual)
    assert_loads_as_trained(areno.load(shutil.copytree(usual / "final", tmp_path / "copy")), usual)
    assert_identical(areno.train(load_recipe(usual / "recipe.yaml", [f"output={tmp_path / 'again'}"])), usual)


def test_each_epoch_visits_every_row_once_in_a_new_order(tmp_path):
    run = train(tmp_path, train={"steps": None, "epochs": 2, "batch_size": 5})
    tokens = tiny.metrics(run, "tokens")
    assert sum(tokens[:5]) == sum(tokens[5:]) == record(run)["data"]["train"]["tokens"]
    assert tokens[:5] != tokens[5:]


@pytest.mark.newest_transformers
def test_training_goes_on_from_an_adapter(usual, tmp_path):
    for name, lora in [("adapter", {}), ("all", False)]:
        run = train(tmp_path, name, lora=lora, model={"adapter": str(usual / "final")}, train={"lr": 1e-3})
        first, *_, last = tiny.metrics(run, "eval_loss")
        assert first == pytest.approx(tiny.metrics(usual, "eval_loss")[-1], rel=1e-5)
        assert last < first
        assert_loads_as_trained(areno.load(run), run)


@pytest.mark.filterwarnings("ignore:.*tie")
@pytest.mark.parametrize("tied", [True, False], ids=["tied", "untied"])
@pytest.mark.parametrize(
    "sections",
    [
        {"lora": {"targets": ["q_proj", "lm_head", "embed_tokens"]}},
        {"model": {"added_tokens": ["red green", "tiger"]}},
        {"model": {"added_tokens": ["red green", "tiger"]}, "lora": False},
    ],
    ids=["head-and-embeddings", "added-tokens", "added-tokens-all-weights"],
)
@pytest.mark.newest_transformers
def test_embeddings_and_head_train_as_in_stock_transformers(tmp_path, tied, sections):
    tiny.model_folder(tmp_path / "model", tie_word_embeddings=tied)
    sections = sections | {"train": {"optimizer": "sgd", "lr": 0.3, "batch_size": 12}}
    run = train(tmp_path, **sections)
    assert_same_result(run, train(tmp_path, "stock", engine={"patch": False}, **sections))

    tuned, start = areno.load(run), areno.load(run, tuned=False)
    assert_loads_as_trained(tuned, run)
    token = torch.tensor(AutoTokenizer.from_pretrained(run / "final").encode("tiger")[:1], device=tuned.device)
    hidden = torch.ones(1, 32, device=tuned.device)
    assert not torch.allclose(tuned.get_input_embeddings()(token), start.get_input_embeddings()(token))
    assert not torch.allclose(
        tuned.get_output_embeddings()(hidden)[0, token], start.get_output_embeddings()(hidden)[0, token]
    )


@pytest.mark.newest_transformers
def test_an_adapter_keeps_its_added_tokens_and_takes_no_others(tmp_path):
    first = train(tmp_path, "first", model={"added_tokens": ["tiger"]})
    second = train(tmp_path, "second", model={"adapter": str(first / "final")})
    assert tiny.metrics(second, "eval_loss")[0] == pytest.approx(tiny.metrics(first, "eval_loss")[-1], rel=1e-5)
    with pytest.raises(InputError, match="does not train 'piano'"):
        train(tmp_path, model={"adapter": str(first / "final"), "added_tokens": ["tiger", "piano"]})


def test_a_spare_token_in_the_models_own_tokenizer_adds_no_embedding(tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<image>"], special_tokens=True)
    tokenizer.save_pretrained(tiny.model_folder(tmp_path / "model"))
    assert len(weights(train(tmp_path, lora=False))["lm_head.weight"]) == tiny.VOCABULARY


@pytest.mark.newest_transformers
def test_a_model_without_a_plugin_trains_unfused(tmp_path):
    tiny.model_folder(tmp_path / "model", "gpt2")
    run = train(tmp_path)
    assert not record(run)["patch"]["patched"]
    assert_loads_as_trained(areno.load(run), run)


@pytest.mark.newest_transformers
def test_a_random_start_is_drawn_again_on_loading(tmp_path):
    run = train(tmp_path, model={"init": "random", "config": {"num_hidden_layers": 1}})
    assert_loads_as_trained(areno.load(run), run)


@pytest.mark.parametrize("init", ["pretrained", "random"])
@pytest.mark.newest_transformers
def test_nf4(tmp_path, init):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    tiny.model_folder(tmp_path / "model", hidden_size=64)
    sections = {"model": {"quantize": "nf4", "init": init}, "train": {"optimizer": "sgd", "lr": 0.3}}
    run = train(tmp_path, **sections)
    stock = train(tmp_path, "stock", engine={"patch": False}, **sections)
    assert tiny.metrics(run) == pytest.approx(tiny.metrics(stock), rel=1e-3)
    model = areno.load(run)
    assert sum(isinstance(module, bitsandbytes.nn.Linear4bit) for module in model.modules()) == 14
    assert_loads_as_trained(model, run, rel=1e-3)


@pytest.mark.parametrize(("patch", "lora"), [(False, {}), (True, {}), (True, {"dora": True}), (True, {"rslora": True})])
def test_nf4_trains_as_its_dequantized_weights_do(tmp_path, monkeypatch, patch, lora):
    """Also on a CPU for which bitsandbytes has a faster product without a gradient."""
    bitsandbytes = pytest.importorskip("bitsandbytes")
    monkeypatch.setattr(bitsandbytes.nn.modules, "has_avx512bf16", lambda: True)
    tiny.model_folder(tmp_path / "model", hidden_size=64)
    settings = {"optimizer": "sgd", "lr": 0.3}
    run = train(tmp_path, model={"quantize": "nf4"}, lora=lora, train=settings, engine={"patch": patch})

    quantized, dense = areno.load(run, tuned=False), AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    for path, layer in quantized.named_modules():
        if isinstance(layer, bitsandbytes.nn.Linear4bit):
            weight = bitsandbytes.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
            dense.get_submodule(path).weight.data.copy_(weight)
    dense.save_pretrained(tmp_path / "model")
    expected = train(tmp_path, "dense", lora=lora, train=settings, engine={"patch": False})
    for key in ("loss", "grad_norm"):
        assert tiny.metrics(run, key) == pytest.approx(tiny.metrics(expected, key), rel=1e-3)


@pytest.mark.parametrize(("storage", "lr"), [("float32", 1e-5), ("bfloat16", 2e-4)])
def test_bfloat16_keeps_updates_too_small_for_it(tmp_path, storage, lr):
    settings = {"lr": lr, "schedule": "constant", "storage": storage}
    run = train(tmp_path, lora=False, model={"dtype": "bfloat16"}, train=settings)
    moved = (weights(run)["model.norm.weight"] - 1).abs()  # next to 1, bfloat16 has steps of 4e-3
    assert lr < moved.max() < 5 * lr


def test_float16_scales_its_loss_and_backs_off(tmp_path, monkeypatch):
    settings = {"optimizer": "sgd", "lr": 0.3, "steps": 8}
    half, full = train(tmp_path, "half", model={"dtype": "float16"}, train=settings), train(tmp_path, train=settings)
    assert tiny.metrics(half, "loss_scale") == [4096] * 8
    assert tiny.metrics(half, "grad_norm") == pytest.approx(tiny.metrics(full, "grad_norm"), rel=2e-2)

    monkeypatch.setattr(guard, "FIRST_LOSS_SCALE", 2.0**24)
    run = train(tmp_path, "overflowing", model={"dtype": "float16"}, train=settings)
    assert tiny.metrics(run, "loss_scale")[:2] == [2**24, 2**22]
    assert history(run)[1]["skipped"] == "float16 overflow"
    assert history(run)[-1]["eval_loss"] < history(run)[0]["eval_loss"]


def test_a_non_finite_loss_is_skipped_and_its_row_named(tmp_path, caplog):
    poison(tmp_path, [7])
    run = train(tmp_path, train={"shuffle": False, "save_every": 1, "keep": 4})
    assert f"step 2: the loss is not finite on {tmp_path / 'train.jsonl'}:7. " in caplog.text
    assert [loss is None for loss in tiny.metrics(run)] == [False, True, False, False]
    first, second, third = ((run / f"checkpoints/step-{n}/tensors-0.safetensors").read_bytes() for n in (1, 2, 3))
    assert first == second != third


def test_a_non_finite_gradient_under_a_finite_loss_is_skipped(tmp_path, monkeypatch):
    def score(*arguments, original=scorer.score, **options):
        scores = original(*arguments, **options)
        if scores.logprobs.requires_grad:
            scores.logprobs.register_hook(lambda gradient: gradient * math.inf)
        return scores

    monkeypatch.setattr(scorer, "score", score)
    with pytest.raises(RunStoppedError, match="nothing was learnt"):
        train(tmp_path, train={"steps": 2, "eval_every": 1})
    assert tiny.metrics(tmp_path / "run", "skipped") == ["non-finite gradient"] * 2
    assert len(set(tiny.metrics(tmp_path / "run", "eval_loss"))) == 1


def test_a_lasting_non_finite_loss_stops_the_run(tmp_path):
    poison(tmp_path, [5, 9, 13, 14])
    with pytest.raises(RunStoppedError, match=r"train.jsonl:13, .*train.jsonl:14, which makes 3"):
        train(tmp_path, train={"shuffle": False})
    assert record(tmp_path / "run")["status"] == "failed"
    assert not (tmp_path / "run/final").exists()


@pytest.mark.parametrize("lr", [1e30, 3e38])
@pytest.mark.parametrize("steps", [1, 2])
def test_a_model_that_has_blown_up_is_no_result(tmp_path, lr, steps):
    with pytest.raises(RunStoppedError, match="not finite"):
        train(tmp_path, train={"lr": lr, "steps": steps})
    assert not (tmp_path / "run/final").exists()


def limit_memory(monkeypatch, fits):
    """Has a training pass run out of memory, after it has added to the gradients, unless `fits(model, tokens)`."""

    def score(model, inputs, *rest, original=scorer.score):
        scores, input_ids = original(model, inputs, *rest), inputs["input_ids"]
        if torch.is_grad_enabled() and running and not fits(model, input_ids.numel()):
            scores.logprobs.sum().backward()
            torch.empty(2**50, device=input_ids.device)
        if not torch.is_grad_enabled():  # the first evaluation has begun
            running.append(True)
        return scores

    running = []
    monkeypatch.setattr(scorer, "score", score)


def test_a_step_out_of_memory_is_tried_again_smaller_and_loses_nothing(usual, tmp_path, monkeypatch, caplog):
    limit_memory(monkeypatch, lambda model, tokens: tokens < 64 and model.is_gradient_checkpointing)
    run = train(tmp_path, train={"optimizer": "sgd", "lr": 0.3})
    assert "out of memory; trying again with checkpointing: true" in caplog.text
    assert record(run)["plan"]["micro_batch_tokens"] < 64
    assert_same_result(run, usual)


def test_a_row_that_can_never_fit_is_named(tmp_path, monkeypatch):
    limit_memory(monkeypatch, lambda model, tokens: False)
    with pytest.raises(RunStoppedError, match=r"out of memory on .*train.jsonl:\d+ alone"):
        train(tmp_path)


@pytest.mark.newest_transformers
def test_mistakes_about_the_model_are_input_errors_and_leave_no_run(tmp_path):
    with pytest.raises(InputError, match="has no `hiden_size`"):
        train(tmp_path, model={"config": {"hiden_size": 8}})
    with pytest.raises(InputError, match=r"no adapter_model\.safetensors"):
        train(tmp_path, model={"adapter": str(tmp_path / "model")})

    file = tmp_path / "model/model.safetensors"
    file.write_bytes(file.read_bytes()[:1000])
    with pytest.raises(InputError, match="cannot load"):
        train(tmp_path)
    file.unlink()
    torch.save(tiny.model().state_dict(), file.with_name("pytorch_model.bin"))
    with pytest.raises(InputError, match="safetensors"):
        train(tmp_path)
    assert not (tmp_path / "run/run.json").exists()
