"""Several CPU processes over gloo give what one gives."""

import os
import re
import signal
import subprocess
import sys
import time
from functools import partial

import pytest
import torch

from areno import compat
from areno.runs import samples
from tests import tiny
from tests.export.test_quantized import in_fp8, in_mxfp4
from tests.trainer import faults
from tests.trainer.runs import (
    LOOPBACK,
    ON_ONE_CORE,
    Command,
    assert_identical,
    assert_same_result,
    finish,
    recipe_file,
    record,
    weights,
)

# Five rows a step are uneven between two processes, and so are their micro-batches. The epoch's last step has one row,
# so the other process has no trained token then.
TRAIN = {"steps": 5, "batch_size": 5, "micro_batch_tokens": 60, "lr": 1e-3, "save_every": 2, "samples": 1}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("devices")
    tiny.model_folder(folder / "model", tie_word_embeddings=True)
    tiny.write_jsonl(folder / "train.jsonl", tiny.conversations(16))
    finish("train", recipe_file(folder, "lora", train=TRAIN))
    finish("train", recipe_file(folder, "all", train=TRAIN, lora=False))
    return folder


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
@pytest.mark.parametrize("trained", ["lora", "all"])
def test_two_processes_give_the_result_of_one(folder, tmp_path, parallel, trained):
    command = ["train", folder / f"{trained}.yaml", f"train.parallel={parallel}"]
    mapped = partial(faults.require_mapped_weights, tmp_path)
    printed = finish(*command, f"output={tmp_path / 'two'}", ranks=2, prepare=mapped)
    assert printed.count("on 2 x cpu") == 1
    assert "Warning" not in printed
    assert_same_result(tmp_path / "two", folder / trained)
    assert (tmp_path / "two" / samples.FILE).read_text() == (folder / trained / samples.FILE).read_text()

    killed = [*command, f"output={tmp_path / 'killed'}"]
    status, _ = Command(*killed, ranks=2, prepare=partial(faults.signal_after_step, 4, signal.SIGKILL)).wait()
    assert status == -signal.SIGKILL
    assert "resuming after step 2" in finish(*killed, "--resume", ranks=2)
    assert_identical(tmp_path / "killed", tmp_path / "two")


def experts_in(dtype):
    def write(folder):
        experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "head_dim": 16}
        tiny.model("qwen3_moe", hidden_size=64, mlp_only_layers=[0], **experts).to(dtype).save_pretrained(folder)
        tiny.tokenizer().save_pretrained(folder)

    return write


NF4 = {"model": {"quantize": "nf4", "quantize_experts": compat.FSDP_TAKES_INTEGERS}}
CONVERTED = {
    "nf4": (experts_in(torch.float32), NF4),
    "nf4, unfused": (experts_in(torch.float32), NF4 | {"engine": {"patch": False}}),
    "cast and stacked": (experts_in(torch.bfloat16), {"lora": False}),
    "dequantized": (lambda folder: in_fp8(folder, folder.with_name("twin")), {}),
    "mxfp4": (lambda folder: in_mxfp4(folder, folder.with_name("twin")), {}),
}


@pytest.mark.parametrize("kind", CONVERTED)
def test_weights_that_change_as_they_load_are_held_once_and_give_the_result_of_one_process(tmp_path, kind):
    write, sections = CONVERTED[kind]
    write(tmp_path / "model")
    (scratch := tmp_path / "scratch").mkdir()
    command = ["train", recipe_file(tmp_path, train=TRAIN | {"steps": 2}, **sections)]
    finish(*command, f"output={tmp_path / 'one'}")
    sharded = [f"output={tmp_path / 'two'}", "train.parallel=fsdp", "train.checkpointing=true"]
    finish(*command, *sharded, ranks=2, prepare=partial(faults.require_mapped_weights, scratch))
    assert_same_result(tmp_path / "two", tmp_path / "one")
    assert (tmp_path / "two" / samples.FILE).read_text() == (tmp_path / "one" / samples.FILE).read_text()
    assert not list(scratch.glob("areno-*"))


@pytest.mark.skipif(not faults.SMAPS.exists(), reason="reads Linux's account of memory")
def test_a_process_keeps_none_of_the_memory_in_which_it_converted_weights(tmp_path):
    model = tiny.model(hidden_size=512, intermediate_size=2048, num_hidden_layers=16)
    model.bfloat16().save_pretrained(tiny.model_folder(tmp_path / "model"))
    command = ["train", recipe_file(tmp_path), "train.parallel=fsdp"]
    printed = finish(*command, ranks=2, prepare=faults.print_memory_taken_by_loading)
    first, second = map(int, re.findall(r"loading took (-?\d+)", printed))
    assert max(first, second) < 4 * model.num_parameters() / 4  # a quarter of its bytes in float32


def test_no_room_for_converted_weights_is_told_once(folder, tmp_path):
    command = ["train", folder / "lora.yaml", f"output={tmp_path}", "train.parallel=fsdp", "model.dtype=bfloat16"]
    status, printed = Command(*command, ranks=2, prepare=faults.fill_disk).wait()
    assert (status, printed.count("set TMPDIR")) == (2, 1), printed


def test_ddp_with_weights_that_no_pass_uses(tmp_path):
    tiny.model_folder(tmp_path / "model", "gpt2", add_cross_attention=True, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0)
    recipe = recipe_file(tmp_path, lora=False, train={"optimizer": "sgd", "steps": 2})
    finish("train", recipe)
    finish("train", recipe, f"output={tmp_path / 'two'}", ranks=2)
    assert_same_result(tmp_path / "two", tmp_path / "run")


def test_a_checkpoint_resumes_at_another_world_size(folder, tmp_path):
    command = ["train", folder / "all.yaml", f"output={tmp_path}", "--resume"]
    for step, ranks, parallel in [(1, 2, "fsdp"), (2, 1, "ddp"), (3, 3, "fsdp")]:
        stop = partial(faults.signal_after_step, step, signal.SIGTERM, only_rank=ranks - 1)
        _, printed = Command(*command, f"train.parallel={parallel}", ranks=ranks, prepare=stop).wait()
        assert printed.count(f"stopped after step {step}") == 1, printed
    finish(*command, ranks=2)
    assert_same_result(tmp_path, folder / "all")


def test_a_callback_in_the_first_process_finishes_the_run_in_all(folder, tmp_path):
    finish("train", folder / "all.yaml", f"output={tmp_path / 'one'}", prepare=partial(faults.finish_at_step, 3))
    command = ["train", folder / "all.yaml", f"output={tmp_path / 'two'}", "train.parallel=fsdp"]
    finish(*command, ranks=2, prepare=partial(faults.finish_at_step, 3))
    assert record(tmp_path / "two")["steps_done"] == 3
    assert_same_result(tmp_path / "two", tmp_path / "one")


def test_shards_skip_a_step_that_is_not_finite_as_one_process_does(tmp_path):
    faults.poison(tmp_path, [7])
    recipe = recipe_file(tmp_path, train={"shuffle": False, "lr": 1e-3})
    finish("train", recipe)
    assert "train.jsonl:7" in finish("train", recipe, f"output={tmp_path / 'two'}", "train.parallel=fsdp", ranks=2)
    assert tiny.metrics(tmp_path / "two", "skipped") == ["non-finite loss"]
    torch.testing.assert_close(weights(tmp_path / "two"), weights(tmp_path / "run"), rtol=1e-4, atol=2e-6)


def test_where_one_process_cannot_capture_all_go_on_without_graphs(folder, tmp_path):
    prepare = partial(faults.refuse_capture, 1)
    printed = finish("train", folder / "lora.yaml", f"output={tmp_path}", ranks=2, prepare=prepare)
    assert "without CUDA graphs, because the host waits for the GPU at rope.py:1" in printed
    assert record(tmp_path)["plan"]["cuda_graphs"] == []
    assert_same_result(tmp_path, folder / "lora")


def test_a_mistake_is_told_once(folder):
    status, printed = Command("train", folder / "lora.yaml", ranks=2).wait()
    assert (status, printed.count("already holds a run")) == (2, 1)


def test_the_launcher_and_torchrun(folder, tmp_path):
    """`--devices` starts the run, and takes its processes along when it is killed. torchrun finishes the run."""
    environment = os.environ | ON_ONE_CORE | {"GLOO_SOCKET_IFNAME": LOOPBACK}
    arguments = ["-m", "areno", "train", folder / "lora.yaml", "train.steps=40"]
    finish(*arguments[2:], f"output={tmp_path / 'unbroken'}", ranks=2)

    run = tmp_path / "run"
    with subprocess.Popen([sys.executable, *arguments, f"output={run}", "--devices", "2"], env=environment) as launcher:
        while launcher.poll() is None and not list(run.glob("checkpoints/step-*")):
            time.sleep(0.02)
        launcher.kill()
    time.sleep(0.5)
    assert (record(run)["processes"], record(run)["status"]) == (2, "running")

    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    subprocess.run(
        [*torchrun, "--nproc-per-node=2", *arguments, f"output={run}", "--resume"], env=environment, check=True
    )
    assert_identical(run, tmp_path / "unbroken")
