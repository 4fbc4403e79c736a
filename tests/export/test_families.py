"""Every supported family, in its published class, through training and into every form. New plugins join in."""

import json
import runpy
import shutil
import sys

import pytest
import torch
from peft import PeftModel

import areno
from areno.export import llama_cpp
from areno.export.fidelity import distance
from areno.models.conformance import families, tiny_config
from tests.cli.shell import areno as shell
from tests.export.published import EXTRA_FILES, error, export, load, logits, publish, tensors, train

PUBLISHED = sorted({tiny_config(family).model_type for family in families()})


@pytest.fixture(scope="module")
def converter():
    """llama.cpp's own, run in this process, which saves importing torch each time. None if it is not on PATH."""
    if not (script := shutil.which(llama_cpp.CONVERTER)):
        return None
    found = runpy.run_path(script)
    # It takes only the tokenizers that it has a hash of, and in some families only SentencePiece's.
    base = found["TextModel"]
    base.get_vocab_base_pre, base._set_vocab_sentencepiece = lambda *_: "gpt-2", base._set_vocab_gpt2

    def convert(self, model, to, dtype, name):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, "argv", [script, str(model), "--outfile", str(to), "--outtype", "f16"])
            try:
                found["main"]()
            except (Exception, SystemExit) as error:
                raise areno.InputError(f"the converter failed: {error!r}") from error

    return convert


@pytest.mark.parametrize("family", PUBLISHED)
def test_from_the_published_checkpoint_to_every_export(tmp_path, monkeypatch, converter, family):
    source = publish(tmp_path / "model", family)
    run = train(tmp_path)
    record = json.loads((run / "run.json").read_text())
    assert "loss head" in record["patch"]["patched"].values()
    base = load(source)
    untuned, trained = logits(base), logits(areno.load(run, device="cpu"))
    assert error(untuned, trained) > 1e-2

    adapted = PeftModel.from_pretrained(base, export(run, "--format", "adapter", to="adapter"))
    assert error(logits(adapted), trained) < 1e-4

    merged = export(run)
    assert error(logits(load(merged)), trained) < 1e-4
    before, after = tensors(source), tensors(merged)
    assert {name: x.shape for name, x in after.items()} == {name: x.shape for name, x in before.items()}
    changed = [name for name, x in after.items() if not torch.equal(x, before[name])]
    assert 0 < len(changed) <= sum(name.endswith("lora_A") for name, _ in adapted.named_modules())
    assert all((merged / name).read_text() == text for name, text in EXTRA_FILES.items())
    assert without_dtypes(merged) == without_dtypes(source)

    if converter:
        monkeypatch.setattr(llama_cpp.LlamaCpp, "convert", converter)
        status, _, err = shell("export", run, "--to", tmp_path / "gguf", "--format", "gguf")
        if status:  # which is right only if llama.cpp does no better with the source
            assert (fault := fault_with(source, tmp_path / "source.gguf")) and fault in err


def fault_with(source, gguf):
    """Words from the error that an export of the untuned model would end in."""
    tools = llama_cpp.LlamaCpp.at(None)
    try:
        tools.convert(source, gguf, "float16", "source")
        ids, found = tools.next_logits(gguf, "What comes after 1, 2 and 3? Answer in one word:")
    except areno.InputError as refusal:
        return str(refusal)[:18]
    expected = load(source)(input_ids=torch.tensor([ids]), use_cache=False).logits[0, -1].detach()
    return "changed the logits" if distance(torch.from_numpy(found), expected) > 0.05 else None


def without_dtypes(folder):
    def strip(section):
        return {key: value for key, value in section.items() if key != "dtype"}

    return json.loads((folder / "config.json").read_text(), object_hook=strip)
