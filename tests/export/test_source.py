"""final/ and an export are the source's folder, changed only where training makes it wrong."""

import io
import json
import re
import shutil
from collections import namedtuple
from pathlib import Path

import pytest
import sentencepiece
import torch
from huggingface_hub import constants
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import areno
from areno.models.conformance import tiny_model
from areno.models.folder.rewrite import Rewrite
from tests import tiny
from tests.cli.shell import areno as shell
from tests.export.published import EXTRA_FILES, edit, error, export, load, logits, publish, store, tensors, train

both = pytest.mark.parametrize("lora", [True, False], ids=["lora", "all weights"])


def results(run):
    is_adapter = (run / "final" / "adapter_config.json").exists()
    return [export(run)] if is_adapter else [export(run), run / "final"]


def read(path):
    return json.loads(path.read_text())


@pytest.mark.parametrize("family", ["qwen3_5_moe", "gemma3", "nemotron_h", "mixtral"])
def test_with_all_weights_trained_the_towers_and_unused_tensors_are_carried_over(tmp_path, family):
    before = tensors(publish(tmp_path / "model", family))
    run = train(tmp_path, lora=False, data={}, engine={"patch": False})
    assert ("mtp.fc.weight" in before) == (family == "qwen3_5_moe")
    for folder in results(run):
        after = tensors(folder)
        assert after.keys() == before.keys()
        for name in (name for name in before if any(part in name for part in ("mtp.", "vis", "multi_modal"))):
            assert after[name].dtype == torch.bfloat16 and torch.equal(after[name], before[name])
        assert all((folder / name).read_text() == text for name, text in EXTRA_FILES.items())
        assert read(folder / "config.json").keys() == read(tmp_path / "model" / "config.json").keys()
        assert eval_loss(load(folder), tmp_path) == pytest.approx(tiny.metrics(run, "eval_loss")[-1], rel=1e-3)


@torch.no_grad()
def eval_loss(model, folder):
    tokenizer, losses = tiny.tokenizer(), []
    for row in map(json.loads, (folder / "eval.jsonl").read_text().splitlines()):
        prompt = tokenizer.apply_chat_template(row["messages"][:1], add_generation_prompt=True, return_dict=False)
        ids = torch.tensor(prompt + tokenizer(row["messages"][1]["content"] + "<|im_end|>").input_ids)
        found = model(input_ids=ids[None], use_cache=False).logits[0, len(prompt) - 1 : -1]
        losses.append(torch.nn.functional.cross_entropy(found, ids[len(prompt) :], reduction="none"))
    return torch.cat(losses).mean().item()


def test_adapted_experts_go_back_into_the_tensors_that_they_came_from(tmp_path):
    before = tensors(publish(tmp_path / "model", "mixtral", num_local_experts=12))
    run = train(tmp_path, lora={"experts": True})
    assert (
        tensors(export(run)).keys() == before.keys()
        and "model.layers.0.block_sparse_moe.experts.11.w3.weight" in before
    )
    assert error(logits(load(tmp_path / "out")), logits(areno.load(run, device="cpu"))) < 1e-4


def test_experts_that_are_published_transposed_stay_so(tmp_path):
    source = publish(tmp_path / "model", "qwen3_vl_moe")
    stacks = {name: x for name, x in load(source).state_dict().items() if ".experts." in name}
    store(source, before := tensors(source) | {name: x.mT for name, x in stacks.items()})
    run = train(tmp_path, lora={"experts": True})
    after = tensors(export(run))
    assert stacks and all(after[name].shape == before[name].shape != x.shape for name, x in stacks.items())
    assert error(logits(load(tmp_path / "out")), logits(areno.load(run, device="cpu"))) < 1e-4


@both
def test_files_are_copied_as_they_are_but_for_other_copies_of_the_weights(tmp_path, lora):
    source = publish(tmp_path / "model", "llama")
    kept = ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "notes/usage.txt"]
    dropped = ["pytorch_model.bin", "consolidated.safetensors", "original/consolidated.00.pth", "original/params.json"]
    for name in [kept[-1], *dropped, ".git/HEAD", "trainer_state.json"]:
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text("old")
    edit(source / "tokenizer_config.json", for_other_tools=1)
    for folder in results(train(tmp_path, lora=lora)):
        assert all((folder / name).read_bytes() == (source / name).read_bytes() for name in kept)
        assert not any((folder / name).exists() for name in [*dropped, ".git", "trainer_state.json"])
    assert not (tmp_path / "out" / "run.json").exists()


@both
def test_all_forms_have_the_same_stop_tokens_and_the_sources_sampling(tmp_path, lora):
    """transformers loads a temperature without `do_sample`, but refuses to save it."""
    source = publish(tmp_path / "model", "llama")
    (source / "generation_config.json").write_text('{"temperature": 0.6, "eos_token_id": 0}')
    run = train(tmp_path, lora=lora)
    folders = [run / "final", export(run), *([export(run, "--format", "adapter", to="adapter")] if lora else [])]
    for settings in [areno.load(run).generation_config, *map(GenerationConfig.from_pretrained, folders)]:
        assert (settings.eos_token_id, settings.pad_token_id, settings.temperature) == ([2, 0], 0, 0.6)


def test_a_new_template_reaches_every_place_where_the_source_has_one(tmp_path):
    source = publish(tmp_path / "model", "llama")
    (source / "chat_template.jinja").unlink()
    edit(source / "tokenizer_config.json", chat_template="old")
    (source / "chat_template.json").write_text('{"chat_template": "old"}')
    (tmp_path / "new.jinja").write_text(tiny.CHATML)
    out = export(train(tmp_path, data={"chat_template": str(tmp_path / "new.jinja")}))
    assert {read(out / name)["chat_template"] for name in ("tokenizer_config.json", "chat_template.json")} == {
        tiny.CHATML
    }


@both
def test_added_tokens_grow_a_wrappers_tables_and_keep_its_sentencepiece_file(tmp_path, lora):
    source = publish(tmp_path / "model", "gemma3", vocab_size=len(tiny.tokenizer()))
    pieces = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(tiny.WORDS), model_writer=pieces, vocab_size=24, hard_vocab_limit=False, minloglevel=2
    )
    (source / "tokenizer.model").write_bytes(pieces.getvalue())
    run = train(tmp_path, lora=lora, model={"added_tokens": ["<x>"]})
    for folder in results(run):
        new = len(tiny.tokenizer())
        assert AutoTokenizer.from_pretrained(folder)("<x>").input_ids[-1] == new
        assert read(folder / "tokenizer_config.json")["added_tokens_decoder"][str(new)]["content"] == "<x>"
        assert (folder / "tokenizer.model").read_bytes() == pieces.getvalue()
        assert error(logits(load(folder)), logits(areno.load(run, device="cpu"))) < 1e-4


@both
def test_the_recipes_changes_to_the_config_are_written_and_what_they_cut_off_is_not(tmp_path, lora):
    publish(tmp_path / "model", "llama")
    run = train(tmp_path, lora=lora, model={"config": {"num_hidden_layers": 1, "rms_norm_eps": 0.1}})
    for folder in results(run):
        assert error(logits(load(folder)), logits(areno.load(run, device="cpu"))) < 1e-4


@pytest.mark.parametrize("start", ["random weights", "no head"])
def test_what_was_drawn_at_random_is_drawn_again(tmp_path, start):
    source = publish(tmp_path / "model", "llama")
    store(source, {name: x for name, x in tensors(source).items() if name != "lm_head.weight"})
    run = train(tmp_path, model={"init": "random" if start == "random weights" else "pretrained"})
    assert error(logits(load(export(run))), logits(areno.load(run, device="cpu"))) < 1e-4


def test_an_adapter_from_elsewhere_merges_with_its_own_biases_and_modules(tmp_path):
    base = load(publish(tmp_path / "model", "qwen2"))
    settings = LoraConfig(target_modules=["q_proj"], bias="all", modules_to_save=["lm_head"], task_type="CAUSAL_LM")
    get_peft_model(base, settings).save_pretrained(tmp_path / "first")
    run = train(tmp_path, model={"adapter": str(tmp_path / "first")})
    assert error(logits(load(export(run))), logits(areno.load(run, device="cpu"))) < 1e-4


@pytest.mark.parametrize(("name", "fault"), [("model.norm.weight", "finds no value for"), ("x", "has no place for")])
def test_a_missing_or_unused_tensor_fails_the_read_back(tmp_path, monkeypatch, name, fault):
    run, write = train(tmp_path), Rewrite.write

    def spoil(self, folder):
        write(self, folder)
        state = tensors(folder)
        store(folder, state | {name: torch.ones(1)} if state.pop(name, None) is None else state)

    monkeypatch.setattr(Rewrite, "write", spoil)
    status, _, err = shell("export", run, "--to", tmp_path / "out")
    assert status == 1 and f"LlamaForCausalLM {fault} 1 tensors, such as {name}" in err
    assert not (tmp_path / "out").exists()


def test_a_run_that_could_not_save_its_end_does_not_start(tmp_path, monkeypatch):
    source = publish(tmp_path / "model", "llama")
    (source / "processor_config.json").write_text("{cut off")
    (tmp_path / "new.jinja").write_text(tiny.CHATML + "{# another #}")
    with pytest.raises(areno.InputError, match=r"could not save its result.*processor_config\.json"):
        train(tmp_path, lora=False, data={"chat_template": str(tmp_path / "new.jinja")})

    monkeypatch.setattr(shutil, "disk_usage", lambda path: namedtuple("Usage", "free")(1000))
    with pytest.raises(areno.InputError, match="Make room"):
        train(tmp_path)
    assert not (tmp_path / "run" / "metrics.jsonl").exists()


def test_the_result_is_saved_even_if_the_source_goes_during_the_run(tmp_path):
    source = publish(tmp_path / "model", "gemma3")
    (source / "generation_config.json").write_text('{"temperature": 0.6}')
    recipe = tiny.recipe(tmp_path, lora=False, train={"steps": 1})
    run = areno.train(recipe, callbacks=[lambda _: shutil.rmtree(source, ignore_errors=True)])
    assert eval_loss(load(run / "final"), tmp_path) == pytest.approx(tiny.metrics(run, "eval_loss")[-1], rel=1e-3)


def test_a_run_keeps_to_its_commit_when_the_branch_moves(tmp_path, monkeypatch):
    repository, first, second = tmp_path / "hub" / "models--someone--tiny", "a" * 40, "b" * 40
    publish(repository / "snapshots" / first, "llama")
    publish(repository / "snapshots" / second, "qwen2")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(first)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    run = train(tmp_path, model={"name": "someone/tiny"})
    assert read(run / "run.json")["model_revision"] == first

    (repository / "refs" / "main").write_text(second)
    assert error(logits(load(export(run))), logits(areno.load(run, device="cpu"))) < 1e-4
    assert read(tmp_path / "out" / "config.json")["model_type"] == "llama"
    assert read(export(run, "--format", "adapter", to="adapter") / "adapter_config.json")["revision"] == first


@both
def test_what_the_release_trained_without_its_tower_exports_under_the_published_names(tmp_path, lora):
    """It loaded Qwen3.5 with AutoModelForCausalLM, and saved that through PEFT or transformers."""
    source = publish(tmp_path / "model", "qwen3_5")
    run = train(tmp_path, lora=lora)
    alone = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    if lora:
        settings = LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
        alone = get_peft_model(alone, settings)
    else:
        alone.load_state_dict(tiny_model("qwen3_5_text").state_dict())
    alone.save_pretrained(run / "final")
    for path in (run / "run.json", run / "final" / "run.json"):
        path.write_text(json.dumps({key: value for key, value in read(path).items() if key != "model_class"}))

    trained = logits(alone)
    assert error(logits(areno.load(run, device="cpu")), trained) < 1e-4
    assert error(logits(load(export(run))), trained) < 1e-4
    assert tensors(tmp_path / "out").keys() == tensors(source).keys()
    if lora:
        adapted = PeftModel.from_pretrained(load(source), export(run, "--format", "adapter", to="adapter"))
        assert error(logits(adapted), trained) < 1e-4


def test_an_adapter_that_also_changes_its_base_model_exports(tmp_path):
    source = publish(tmp_path / "model", "llama")
    settings = LoraConfig(r=2, target_modules=["q_proj", "up_proj"], init_lora_weights="pissa", task_type="CAUSAL_LM")
    get_peft_model(load(source), settings).save_pretrained(tmp_path / "pissa")
    run = train(tmp_path, model={"adapter": str(tmp_path / "pissa")})
    trained = logits(areno.load(run, device="cpu"))
    assert error(logits(load(export(run))), trained) < 1e-4
    adapted = PeftModel.from_pretrained(load(source), export(run, "--format", "adapter", to="adapter"))
    assert error(logits(adapted), trained) < 1e-4


@pytest.mark.parametrize("form", ["merged", "adapter"])
def test_a_wrappers_card_loads_the_published_class(tmp_path, monkeypatch, form):
    edit(publish(tmp_path / "model", "qwen3_5") / "config.json", dtype="float32")
    run, names = train(tmp_path), {}
    monkeypatch.chdir(export(run, "--format", form))
    exec(re.search(r"```python\n(.*?)```", Path("README.md").read_text(), re.DOTALL)[1].replace("=128", "=1"), names)
    assert hasattr(names["model"].get_submodule("model" if form == "merged" else "base_model.model.model"), "visual")
    assert error(logits(names["model"]), logits(areno.load(run, device="cpu"))) < 1e-4


def test_a_template_that_only_the_processor_has_is_trained_with(tmp_path):
    source = publish(tmp_path / "model", "idefics3")
    (source / "chat_template.jinja").unlink()
    (source / "chat_template.json").write_text(json.dumps({"chat_template": tiny.CHATML}))
    assert AutoTokenizer.from_pretrained(export(train(tmp_path))).chat_template == tiny.CHATML
