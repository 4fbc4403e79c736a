"""scripts/benchmark in its tiny form, so that a mistake shows here and not on a GPU. No time is asserted."""

import os
import subprocess
import sys
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from areno.models.vision.tower import Tower
from tests import tiny
from tests.images import seeing

SCRIPTS = Path(__file__).parents[2] / "scripts"
sys.path.append(str(SCRIPTS))

from benchmarks import bench, command, images, models, steps, worker  # noqa: E402
from benchmarks.cases import CASES  # noqa: E402

ROWS = [
    "step/*/floor", "step/llama-1b/areno,areno-streams,patch", "step/qwen3-30b-a3b,gemma4-e4b/areno",
    "all-weights/*/floor,areno", "4-bit/*-2k/patch", "capped/*-10gb,*-16gb", "short-rows/smollm2-135m/areno,trl",
    "dpo/llama-1b/areno", "grpo/*/areno", "curve/mamba2-370m", "attention/*-d512", "ssd/4x*/areno-packed",
    "mhc/c4096/areno,compile", "activations/silu_and_mul", "data/50k", "sampling/qwen*", "distill/*/teacher,areno",
    "sharing/llama-1b-grpo/areno", "gap/*-bfloat16",
]  # fmt: skip
"""Each function, and each way of building a model, at least once. `scripts/benchmark --tiny` runs them all."""

SLEEPER = """
import time
last = time.monotonic()
while time.monotonic() - last < 0.3:
    last = time.monotonic()
    time.sleep(0.01)
raise RuntimeError("I was suspended")
"""


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    turns = [row["messages"] for row in tiny.conversations(48) if row["messages"][0]["content"].count(" ") < 6]
    problems = [{"question": user["content"], "answer": answer["content"]} for user, answer in turns * 2]
    tiny.write_jsonl(folder / "gsm8k-train.jsonl", problems)
    pairs = [{"prompt": a[:1], "chosen": a[1:], "rejected": b[1:]} for a, b in pairwise(turns)]
    tiny.write_jsonl(folder / "oasst-preference.jsonl", pairs)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def in_this_process(inputs, tmp_path, monkeypatch):
    monkeypatch.setenv("BENCHMARK_DATA", str(inputs))
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")
    monkeypatch.setattr(models, "TOKENIZER", str(inputs))
    monkeypatch.setattr(bench, "SETTLE_S", 0)
    monkeypatch.setenv("ARENO_CACHE", str(tmp_path))
    monkeypatch.setitem(sys.modules, "fla", None)
    harness = SimpleNamespace(send=lambda question: None, recv=lambda: 0.0)
    return lambda row: worker.measure(row, harness, tmp_path)


def benchmark(*words, **environment):
    arguments = [sys.executable, SCRIPTS / "benchmark", *words]
    return subprocess.run(arguments, env=os.environ | environment, capture_output=True, text=True, check=False)


@pytest.mark.parametrize("row", command.select(ROWS, tiny=True), ids=lambda row: row.name)
def test_a_row_gives_figures(row, in_this_process):
    figures = in_this_process(row)
    assert float(figures.get("ms") or figures.get("Held out") or figures["Tokens"].replace(",", "")) > 0


def test_every_case_is_among_those_rows():
    covered = {row.function for row in command.select(ROWS, tiny=True)}
    assert {case.function for case in CASES.values()} - covered <= {"kernels.delta_rule", "images.sft"}


@pytest.mark.newest_transformers
@seeing.needs_processor
def test_the_wait_for_images_is_counted(in_this_process, monkeypatch):
    if not seeing.HAS_TORCHVISION:
        monkeypatch.setattr(
            images, "save_model", lambda own: seeing.model_folder(own.checkpoint, "qwen3_5", monkeypatch)
        )
    spent = []

    def takes(seconds, method):
        return lambda *arguments: spent.append(seconds) or method(*arguments)

    for module in (bench, images):
        monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: sum(spent), sleep=spent.append))
    monkeypatch.setattr(Tower, "_prepare", takes(0.1, Tower._prepare))
    monkeypatch.setattr(Tower, "_compute", takes(0.3, Tower._compute))
    monkeypatch.setattr(Tower, "_look_ahead", lambda _: None)
    (row,) = command.select(["images/*/areno"], tiny=True)
    figures = in_this_process(row)
    assert (figures["ms"], figures["Waits"]) == ("800.0", "25.0%")  # of two images a step


def test_the_clock_counts_only_the_timed_steps(monkeypatch):
    now, asked = [0.0], []
    monkeypatch.setattr(bench, "time", SimpleNamespace(perf_counter=lambda: now[0], sleep=lambda seconds: None))
    bench.start(SimpleNamespace(send=lambda question: asked.append((question, now[0])), recv=lambda: 0), None, False)

    def loop(tick):
        for seconds in [900, 90, 9, 0.02, 0.04, 7, 7]:
            now[0] += seconds
            tick()

    assert bench.measure(loop, warm=2, timed=2, profiled=1)["ms"] == "30.0"
    assert asked == [("age", 900), ("alone", 990)]


def test_the_floor_has_every_weight_once_and_no_more_attention_than_the_model(monkeypatch):
    monkeypatch.setattr(bench, "tiny", False, raising=False)
    model = models.Setup(shape="gemma4-e4b", rows=1).random_model("meta")
    weights = sum(layer.weight.numel() for layer in model.modules() if isinstance(layer, torch.nn.Linear))
    assert sum(n * inputs * outputs for (_, inputs, outputs), n in steps._products(model, 1).items()) == weights
    # 35 layers with a window of 512 and 8 heads of 256, and 7 global ones with 8 heads of 512.
    assert steps._attentions(model, 2, 2048) == {(8, 512, 8, 2, 256): 35, (2, 2048, 16, 4, 256): 7}


def test_a_curve_is_compared_with_stocks():
    stock, ours = command.select(["curve/mamba2-370m", "steps=2"], tiny=False)
    assert ours.options["steps"] == 2
    lines = list(command.tables({stock: {"_losses": [3, 2]}, ours: {"_losses": [3.25, 1.5]}}, "H100"))
    assert lines[-1] == "| mamba2-370m steps=2 | areno | 0.5000 |"


def test_the_command_times_a_row_alone_and_says_what_became_of_the_others(tmp_path):
    (tmp_path / "liger_kernel.py").write_text(SLEEPER)
    (tmp_path / "unsloth.py").write_text("raise ModuleNotFoundError(name='unsloth')")
    paths = {"BENCHMARK_PATH_LIGER": str(tmp_path), "BENCHMARK_PATH_UNSLOTH": str(tmp_path), "TMPDIR": str(tmp_path)}
    done = benchmark("--tiny", "--top", "1", "step/llama-1b/liger,unsloth", "activations/silu", **paths)
    assert "| llama-1b | unsloth | not measured: unsloth is not installed |" in done.stdout
    assert "RuntimeError: I was suspended" in done.stdout
    assert "activations/silu/areno: ms=" in done.stdout
    assert done.returncode == 1


def test_a_row_ends_at_its_limit(tmp_path):
    (tmp_path / "fla.py").write_text("import time; time.sleep(600)")
    paths = {"BENCHMARK_PATH_FLA": str(tmp_path), "TMPDIR": str(tmp_path)}
    assert "over the limit of 1 s" in benchmark("--tiny", "--limit", "1", "delta-rule/4x2048/fla", **paths).stdout


def test_a_misspelt_row_stops_the_command_before_anything_runs():
    done = benchmark("--tiny", "activations", "step/lama-1b")
    assert (done.returncode, done.stdout) == (2, "")
    assert "no row is named step/lama-1b" in done.stderr
