"""What only a GPU has: graphs, a host that runs ahead, and a limit on memory."""

import gc
import os
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

import areno
from areno import compat
from areno.errors import InputError
from areno.models.conformance import tiny_model
from areno.ops.attention import reference as attention
from areno.ops.card import Card
from areno.trainer import loop, memory
from areno.trainer.distributed.devices import leave
from areno.trainer.distributed.launch import STORE
from areno.trainer.logging.journal import Journal
from areno.trainer.scorer import Scorer
from tests import tiny
from tests.trainer.runs import LOOPBACK, assert_identical, record

pytestmark = pytest.mark.gpu

WIDE = {"hidden_size": 128, "intermediate_size": 256}


def train(folder, name, model=None, **sections):
    if not (folder / "model").exists():
        tiny.model_folder(folder / "model", **WIDE)
    settings = {"steps": 8, "batch_size": 8, "lr": 1e-3, "eval_every": 4} | sections.pop("train", {})
    model = {"dtype": "bfloat16"} | (model or {})
    return areno.train(tiny.recipe(folder, model=model, train=settings, output=str(folder / name), **sections))


def plan(run):
    return record(run)["plan"]


def assert_same_curves(run, other, rel):
    for key in ("loss", "eval_loss", "grad_norm"):
        assert tiny.metrics(run, key) == pytest.approx(
            tiny.metrics(other, key), rel=rel * (10 if key == "grad_norm" else 1)
        )


@pytest.mark.parametrize("lora", [{}, False], ids=["lora", "all"])
def test_graphs_train_as_stock_transformers_does(tmp_path, lora):
    graphs = train(tmp_path, "graphs", lora=lora, train={"micro_batch_tokens": 128, "samples": 1})
    assert len(plan(graphs)["cuda_graphs"]) > 1
    assert_same_curves(graphs, train(tmp_path, "stock", lora=lora, engine={"patch": False}), rel=3e-3)


@pytest.mark.parametrize("model", [{}, {"quantize": "nf4"}, {"hyper_connections": {"streams": 2}}], ids=str)
def test_graphs_recompute_checkpointed_layers(tmp_path, model):
    if "quantize" in model:
        pytest.importorskip("bitsandbytes")
    graphs = train(tmp_path, "graphs", model, train={"checkpointing": True})
    assert plan(graphs)["cuda_graphs"]
    assert_same_curves(graphs, train(tmp_path, "eager", model, engine={"cuda_graphs": False}), rel=3e-3)


def test_checkpointed_layers_with_dropout_take_no_graphs(tmp_path, caplog):
    run = train(tmp_path, "run", lora={"dropout": 0.2}, train={"checkpointing": True}, engine={"cuda_graphs": True})
    assert not plan(run)["cuda_graphs"]
    assert "checkpoints together with dropout" in caplog.text


@pytest.mark.parametrize(("room", "halved"), [(1.6, False), (1.2, True)])
def test_a_micro_batch_is_halved_to_make_room_for_graphs(tmp_path, monkeypatch, room, halved):
    monkeypatch.setattr(memory, "FEWEST_TOKENS", 64)
    tokens = plan(train(tmp_path, "free", train={"steps": 1}))["micro_batch_tokens"]
    monkeypatch.setattr(memory, "_try_out", lambda scorer, plan, *_: plan.micro_batch_tokens)
    monkeypatch.setattr(memory, "free_bytes", lambda: room * tokens / memory.HEADROOM)
    chosen = plan(train(tmp_path, "tight", train={"steps": 1}))
    assert chosen["cuda_graphs"]
    assert (chosen["micro_batch_tokens"] < tokens) == halved


def test_the_pytorch_path_trains_and_resumes_a_run_that_had_graphs(tmp_path, monkeypatch, caplog):
    graphs = train(tmp_path, "graphs", train={"save_every": 3})
    assert plan(graphs)["cuda_graphs"]
    expected = tiny.metrics(graphs)
    monkeypatch.setenv("ARENO_BACKEND", "torch")
    with caplog.at_level("INFO", "areno"):
        plain = train(tmp_path, "torch", train={"samples": 1})
    assert "the host waits for the GPU at attention/reference.py" in caplog.text
    assert_same_curves(plain, graphs, rel=3e-3)

    shutil.rmtree(graphs / "final")
    areno.train(graphs / "recipe.yaml", resume=True)
    assert not plan(graphs)["cuda_graphs"]
    assert tiny.metrics(graphs) == pytest.approx(expected, rel=3e-3)


@pytest.mark.parametrize("kind", ["dynamic", "longrope"])
def test_rope_that_depends_on_the_length_takes_graphs(tmp_path, kind):
    rope = {"rope_type": kind, "factor": 2.0, "rope_theta": 10000.0}
    if kind == "longrope":  # some rows are longer than its original context, and some shorter
        rope |= {"original_max_position_embeddings": 24, "short_factor": [1.0] * 32, "long_factor": [4.0] * 32}
    tiny.model_folder(tmp_path / "model", rope_parameters=rope, **WIDE)
    run = train(tmp_path, "run", engine={"cuda_graphs": True})
    assert plan(run)["cuda_graphs"]
    assert_same_curves(run, train(tmp_path, "stock", engine={"patch": False}), rel=3e-3)


@pytest.mark.parametrize("family", ["glm4_moe_lite", "lfm2", "mistral3", "muse_glimmer", "qwen2_5_vl", "qwen4_exp"])
def test_other_kinds_of_layer_take_graphs(tmp_path, family):
    tiny_model(family).save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    graphs = train(tmp_path, "graphs")
    assert plan(graphs)["cuda_graphs"]
    assert_same_curves(graphs, train(tmp_path, "eager", engine={"cuda_graphs": False}), rel=1e-2)


def test_a_capture_that_fails_for_another_reason_is_given_up(tmp_path, monkeypatch):
    def forward(scorer, batch, original=Scorer.forward):
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError("this operator cannot be captured")
        return original(scorer, batch)

    expected = train(tmp_path, "graphs")
    monkeypatch.setattr(Scorer, "forward", forward)
    run = train(tmp_path, "run")
    assert not plan(run)["cuda_graphs"]
    assert_same_curves(run, expected, rel=3e-3)


def test_fp8_under_graphs_without_the_kernel_that_scales_rows(tmp_path, monkeypatch):
    expected = train(tmp_path, "by-row", {"quantize": "fp8"})
    monkeypatch.setattr(compat, "_scales_by_row", lambda device: False)
    run = train(tmp_path, "run", {"quantize": "fp8"})
    assert plan(run)["cuda_graphs"]
    assert_same_curves(run, expected, rel=1e-2)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "mamba2", "qwen3_5_text"])
def test_the_paths_of_a_t4_train_as_the_kernels_do(tmp_path, monkeypatch, family):
    tiny_model(family, vocab_size=len(tiny.tokenizer())).save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    expected = train(tmp_path, "kernels", {"dtype": "float16"})
    monkeypatch.setattr(Card, "of", lambda device: Card((7, 5)))
    monkeypatch.setattr(attention, "ANY_LENGTH", attention.ANY_LENGTH[1:])  # without FlashAttention
    run = train(tmp_path, "t4", {"dtype": "float16"})
    assert plan(run)["packing"]
    assert_same_curves(run, expected, rel=5e-3)


def test_a_step_never_waits_for_the_device(tmp_path, monkeypatch):
    def add_step(journal, step, *arguments, original=Journal.add_step):
        torch.cuda.set_sync_debug_mode("default")
        original(journal, step, *arguments)
        torch.cuda.set_sync_debug_mode("error" if step < 8 else "default")

    def catch_up(journal, original=Journal.catch_up):
        mode = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("default")  # it reads the step before
        original(journal)
        torch.cuda.set_sync_debug_mode(mode)

    monkeypatch.setattr(Journal, "add_step", add_step)
    monkeypatch.setattr(Journal, "catch_up", catch_up)
    try:
        for graphs in (True, False):
            run = train(tmp_path, f"run-{graphs}", train={"eval_every": 0}, engine={"cuda_graphs": graphs})
            assert len(tiny.metrics(run)) == 8
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_resuming_under_graphs_and_dropout_is_exact(tmp_path):
    run = train(tmp_path, "run", lora={"dropout": 0.2}, train={"save_every": 3})
    assert plan(run)["cuda_graphs"]
    unbroken = load_file(run / "final/adapter_model.safetensors")
    shutil.rmtree(run / "final")
    areno.train(run / "recipe.yaml", resume=True)
    torch.testing.assert_close(load_file(run / "final/adapter_model.safetensors"), unbroken, rtol=0, atol=0)


@pytest.mark.parametrize("lora", [{}, False], ids=["lora", "all"])
def test_fsdp_on_one_device(tmp_path, lora):
    sharded = train(tmp_path, "fsdp", lora=lora, train={"parallel": "fsdp", "samples": 1})
    assert_same_curves(sharded, train(tmp_path, "plain", lora=lora), rel=3e-3)


def test_a_group_of_one_over_nccl(tmp_path):
    plain = train(tmp_path, "plain")
    ways = {"ddp": "engine.cuda_graphs=false", "graphs": "engine.cuda_graphs=true", "fsdp": "train.parallel=fsdp"}
    script = "import areno\nfrom areno.recipe import load_recipe\n" + "".join(
        f"areno.train(load_recipe('plain/recipe.yaml', ['output={name}', '{way}', 'train.save_every=4']))\n"
        for name, way in ways.items()
    )
    group = {STORE: str(tmp_path / "store"), "RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}
    group |= {"GLOO_SOCKET_IFNAME": LOOPBACK, "NCCL_SOCKET_IFNAME": LOOPBACK}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=os.environ | group, check=True)
    for name in ways:
        assert_same_curves(tmp_path / name, plain, rel=3e-3)


@pytest.mark.parametrize("sections", [{"model": {"quantize": "nf4"}}, {"lora": False}], ids=["nf4", "all"])
def test_one_shard_follows_the_plain_run(tmp_path, sections):
    try:
        sharded = train(tmp_path, "sharded", train={"parallel": "fsdp", "samples": 1}, **sections)
    finally:
        leave()
    assert_same_curves(sharded, train(tmp_path, "plain", **sections), rel=3e-3)


@pytest.mark.skipif(not compat.FSDP_TAKES_INTEGERS, reason="needs a newer torch")
def test_one_shard_of_4_bit_experts_follows_the_plain_run(tmp_path):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "head_dim": 64}
    tiny.model_folder(tmp_path / "model", "qwen3_moe", **WIDE, **experts)
    test_one_shard_follows_the_plain_run(tmp_path, {"model": {"quantize": "nf4"}, "engine": {"cuda_graphs": False}})


def test_float16_follows_bfloat16(tmp_path):
    assert_same_curves(train(tmp_path, "half", model={"dtype": "float16"}), train(tmp_path, "plain"), rel=5e-3)


@pytest.mark.parametrize("optimizer", ["adamw", "adamw_8bit"])
def test_bfloat16_storage_follows_float32_and_repeats(tmp_path, optimizer):
    settings = {"lora": False, "train": {"optimizer": optimizer}}
    lean, again = (train(tmp_path, name, **settings, engine={"cuda_graphs": False}) for name in ("lean", "again"))
    assert_identical(lean, again)
    assert_same_curves(lean, train(tmp_path, "wide", lora=False, train={"storage": "float32"}), rel=3e-3)


@pytest.fixture
def cap():
    """Leaves the process so many more bytes than it has."""

    def leave(size):
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + size) / torch.cuda.mem_get_info()[1])

    yield leave
    torch.cuda.set_per_process_memory_fraction(1.0)


def long_rows(folder, name, length):
    if not (folder / "model").exists():
        tiny.model_folder(folder / "model", hidden_size=128, intermediate_size=4096, num_hidden_layers=8)
    tiny.write_jsonl(folder / "long.jsonl", [{"input_ids": [5] * n, "labels": [5] * n} for n in (9, length)])
    data = {"train": str(folder / "long.jsonl"), "eval": 0, "max_length": length}
    return train(folder, name, data=data, train={"steps": 2, "batch_size": 1}, engine={"cuda_graphs": False})


def test_under_a_cap_only_some_layers_are_recomputed(tmp_path, cap):
    free = long_rows(tmp_path, "free", 8192)
    cap(2**30)
    capped = long_rows(tmp_path, "capped", 8192)
    assert 0 < plan(capped)["kept_layers"] < 8 and plan(capped)["keeps_attention"]
    assert tiny.metrics(capped) == tiny.metrics(free)


def test_a_row_too_long_for_the_card_is_named_before_the_first_step(tmp_path, cap):
    cap(2**29)
    with pytest.raises(InputError, match=r"long.jsonl:2 needs a pass over 262,144 tokens.*data.max_length: \d+"):
        long_rows(tmp_path, "run", 2**18)
    assert not (tmp_path / "run" / "metrics.jsonl").exists()


def test_a_step_that_really_runs_out_of_memory_is_tried_again(tmp_path, monkeypatch, caplog):
    expected = train(tmp_path, "plain")

    def accumulate(policy, *arguments, original=loop.accumulate):
        means = original(policy, *arguments)
        if policy.plan.micro_batch_tokens > 128:
            torch.empty(2**40, device="cuda")
        return means

    monkeypatch.setattr(loop, "accumulate", accumulate)
    run = train(tmp_path, "short")
    assert "without CUDA graphs" in caplog.text
    assert plan(run)["micro_batch_tokens"] <= 128
    assert_same_curves(run, expected, rel=3e-3)


def test_grpo_takes_graphs_for_its_updates(tmp_path):
    """The samples of one step are the same either way. Later ones may part ways by rounding."""
    rows = [{"prompt": "red river " * (40 + number)} for number in range(8)]
    grpo = {"group_size": 4, "max_new_tokens": 24, "kl": 0.1, "iterations": 2}
    found = {}
    for graphs in ("auto", False):
        recipe = tiny.recipe(
            tmp_path, model={"dtype": "bfloat16"}, method="grpo", grpo=grpo, output=tmp_path / str(graphs)
        )
        recipe |= {"engine": {"cuda_graphs": graphs}, "train": {"steps": 3, "batch_size": 2}, "data": {"eval": 0}}
        run = areno.train(recipe, train_data=rows, rewards=[lambda completion, row: sum(map(ord, completion))])
        assert bool(plan(run)["cuda_graphs"]) == bool(graphs) and plan(run)["sharing"]
        assert max(tiny.metrics(run, "sampler_gap")) < 0.05
        found[graphs] = [tiny.metrics(run, key)[0] for key in ("reward", "entropy", "grad_norm")]
    assert found["auto"] == pytest.approx(found[False], rel=0.03)
