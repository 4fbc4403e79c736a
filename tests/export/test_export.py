"""What an export writes is loaded by plain transformers and PEFT, and held against the run."""

import json
import re

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import areno
from areno.models.folder import rewrite
from areno.notices import printable
from tests import tiny
from tests.cli.shell import areno as shell

IDS = torch.arange(3, tiny.VOCABULARY, 7)[None]

TIED = {"tie_word_embeddings": True}
RUNS = {
    "lora": ({}, {}),
    "all weights, tied": (TIED, {"lora": False}),
    "dora": ({}, {"lora": {"dora": True}}),
    "adapter on a tied head": (TIED, {"lora": {"targets": ["q_proj", "lm_head"]}}),
    "adapter on tied embeddings": (TIED, {"lora": {"targets": ["q_proj", "embed_tokens"]}}),
    "added tokens, tied": (TIED, {"model": {"added_tokens": ["tiger piano", "<x>"]}}),
    "added tokens, untied": ({}, {"model": {"added_tokens": ["tiger piano", "<x>"]}}),
    "transposed weights": ({"model_type": "gpt2"}, {}),
    "experts": ({"model_type": "mixtral", "num_local_experts": 4}, {"lora": {"experts": True}}),
}


def train(folder, config=None, **sections):
    tiny.model_folder(folder / "model", **config or {})
    return areno.train(tiny.recipe(folder, engine={"patch": False}, **sections))


@torch.no_grad()
def logits(model):
    return model.eval()(input_ids=IDS.to(model.device)).logits.float().cpu()


def error(found, expected):
    return float((found - expected).norm() / expected.norm())


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train(tmp_path_factory.mktemp("lora"))


@pytest.mark.parametrize("case", RUNS)
def test_a_merged_model_is_the_trained_one(tmp_path, case):
    config, sections = RUNS[case]
    run = train(tmp_path, config, **sections)
    status, _, err = shell("export", run, "--to", tmp_path / "out")
    assert status == 0, err

    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    trained = logits(areno.load(run))
    assert error(logits(exported), trained) < 1e-5
    assert error(logits(areno.load(run, tuned=False)), trained) > 1e-2
    if config == TIED:
        assert (exported.lm_head.weight is exported.get_input_embeddings().weight) == ("adapter on" not in case)


@pytest.mark.parametrize("quantize", ["nf4", "fp8"])
def test_an_adapter_is_merged_into_the_quantized_weights_that_it_was_trained_on(tmp_path, quantize):
    run = train(tmp_path, {"hidden_size": 64}, model={"quantize": quantize})
    status, _, err = shell("export", run, "--to", tmp_path / "out")
    assert status == 0, err

    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    on_original_weights = AutoPeftModelForCausalLM.from_pretrained(run / "final")
    trained = logits(areno.load(run))
    assert "quantization_config" not in (tmp_path / "out" / "config.json").read_text()
    assert error(logits(exported), trained) < error(logits(on_original_weights), trained)
    if quantize == "nf4":
        assert error(logits(exported), trained) < 1e-2


def test_half_precision_is_the_float32_sum_rounded_once_and_large_models_are_sharded(run, tmp_path, monkeypatch):
    monkeypatch.setattr(rewrite, "SHARD_BYTES", 30_000)
    assert shell("export", run, "--to", tmp_path, "--dtype", "bfloat16").status == 0

    name = "model.layers.1.mlp.up_proj"
    adapter = load_file(run / "final" / "adapter_model.safetensors")
    a, b = (adapter[f"base_model.model.{name}.lora_{side}.weight"] for side in "AB")
    expected = (tiny.model().get_submodule(name).weight + 2 * b @ a).bfloat16()
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 1
    assert torch.equal(AutoModelForCausalLM.from_pretrained(tmp_path).get_submodule(name).weight, expected)


def test_rounding_that_would_undo_the_training_is_told(tmp_path):
    run = train(tmp_path, train={"lr": 1e-6})
    assert "--dtype float32" in shell("export", run, "--to", tmp_path / "out", "--dtype", "bfloat16").err


def test_the_template_and_the_end_of_turn_reach_a_base_models_export(tmp_path):
    tiny.model(eos_token_id=0).save_pretrained(tmp_path / "model")
    tokenizer = tiny.tokenizer(None)
    tokenizer.eos_token = "<|endoftext|>"
    tokenizer.save_pretrained(tmp_path / "model")
    (tmp_path / "chat.jinja").write_text(tiny.CHATML)
    run = areno.train(tiny.recipe(tmp_path, data={"chat_template": str(tmp_path / "chat.jinja")}))
    (tmp_path / "chat.jinja").unlink()

    assert shell("export", run, "--to", tmp_path / "out").status == 0
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == tiny.CHATML
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "out").generation_config.eos_token_id == [2, 0]


@pytest.mark.parametrize("case", ["lora", "added tokens, tied"])
def test_plain_peft_loads_an_adapter(tmp_path, case):
    run = train(tmp_path, RUNS[case][0], **RUNS[case][1])
    assert shell("export", run, "--to", tmp_path / "out", "--format", "adapter").status == 0
    assert error(logits(AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out")), logits(areno.load(run))) < 1e-5


@pytest.mark.parametrize("form", ["merged", "adapter"])
def test_the_cards_example_answers_as_chat_does(run, tmp_path, monkeypatch, capsys, form):
    assert shell("export", run, "--to", tmp_path, "--format", form).status == 0
    card = (tmp_path / "README.md").read_text()
    assert str(run.parent) not in card
    assert f"{tiny.metrics(run, 'eval_loss')[-1]:.4g} after" in card

    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", card, re.DOTALL)[1].replace("=128", "=8"), {})
    answer = printable(capsys.readouterr().out)
    assert answer == shell("chat", run, "--prompt", "Hello", "--max-new-tokens", 8).out
    assert answer == shell("chat", tmp_path, "--prompt", "Hello", "--max-new-tokens", 8).out


def test_a_merge_that_loses_the_adapter_is_caught_and_leaves_nothing(run, tmp_path, monkeypatch):
    monkeypatch.setattr("peft.tuners.lora.Linear.merge", lambda *args, **kwargs: None)
    status, _, err = shell("export", run, "--to", tmp_path / "out")
    assert (status, list(tmp_path.iterdir())) == (1, [])
    assert "merging the adapter changed the logits" in err


def test_files_are_never_replaced(run, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for target in (tmp_path, tmp_path / "notes.txt", tmp_path / "notes.txt" / "below"):
        assert shell("export", run, "--to", target).status == 2
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize(
    ("change", "options", "remedy"),
    [
        ({"lora": False}, ["--format", "adapter"], "no adapter"),
        ({"model": {"name": "x", "init": "random"}}, ["--format", "adapter"], "random weights"),
        ({"model": {"name": "x", "hyper_connections": 4}}, [], "hyper-connection"),
        ({}, ["--quantize", "q4_0"], "--format gguf"),
        ({}, ["--format", "gguf", "--llama-cpp", "nowhere"], "conda-forge llama.cpp=8646"),
        ({}, [], "--resume"),
    ],
)
def test_what_cannot_be_exported_is_refused_with_a_remedy(run, tmp_path, change, options, remedy):
    record = json.loads((run / "run.json").read_text()) | {"origin": {}}
    record["recipe"] |= change
    (tmp_path / "run.json").write_text(json.dumps(record))
    status, _, err = shell("export", tmp_path, "--to", tmp_path / "out", *options)
    assert status == 2
    assert remedy in err
    assert [file.name for file in tmp_path.iterdir()] == ["run.json"]
