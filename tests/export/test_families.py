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
from tests import tiny
from tests.cli.shell import areno as shell
from tests.export.published import EXTRA_FILES, error, export, load, logits, publish, tensors, train

PUBLISHED = sorted({tiny_config(family).model_type for family in families()})

NO_WINDOW = {"sliding_window": 64}
GEMMA_3 = NO_WINDOW | {
    "query_pre_attn_scalar": 16,
    "final_logit_softcapping": None,
    "vocab_size": len(tiny.tokenizer()),
}
GEMMA_3 |= {"num_hidden_layers": 6, "layer_types": None}
YARN = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 8.0, "original_max_position_embeddings": 64}
YARN |= {"llama_4_scaling_beta": 0.1, "mscale": 1.0, "mscale_all_dim": 1.0, "beta_fast": 32.0, "beta_slow": 1.0}
IN_LLAMA_CPP = {
    **{key: {} for key in ["gpt_oss", "granite", "lfm2_moe", "llama", "olmo2", "qwen3", "qwen3_vl"]},
    **{key: {} for key in ["qwen3_5", "qwen3_5_moe", "qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"]},
    **dict.fromkeys(["gemma2", "mistral", "mixtral", "qwen2", "qwen2_5_vl"], NO_WINDOW),
    **dict.fromkeys(["gemma3", "gemma3_text"], GEMMA_3),
    **dict.fromkeys(["mistral3", "ministral3"], NO_WINDOW | {"rope_parameters": YARN}),
    "falcon_h1": {"head_dim": 16},
    "mamba2": {"n_groups": 1, "time_step_limit": (0.0, 1e9)},
    "nemotron_h": {"layers_block_type": ["linear_attention", "moe", "full_attention", "moe"]},
    "qwen3_moe": {"mlp_only_layers": []},
    "smollm3": {"no_rope_layer_interval": 4},
}
"""The families that must give a GGUF file, each without the features that its tiny model has and llama.cpp lacks."""
OLDER_KEYS = {
    "nemotron_h": {"num_hidden_layers": 4, "hybrid_override_pattern": "ME*E", "rms_norm_eps": 1e-5},
    **{family: {"full_attention_interval": 2} for family in PUBLISHED if family.startswith(("qwen3_5", "qwen3_next"))},
}
"""Published configs have these, which llama.cpp needs and transformers no longer saves."""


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
    source = publish(tmp_path / "model", family, **IN_LLAMA_CPP.get(family, {}))
    config = json.loads((source / "config.json").read_text())
    config.get("text_config", config).update(OLDER_KEYS.get(family, {}))
    (source / "config.json").write_text(json.dumps(config))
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
            assert family not in IN_LLAMA_CPP, err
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
