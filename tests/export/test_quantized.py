"""Checkpoints that are published quantized. Their dense twins, which hold the same values, are the truth."""

import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import areno
from areno.compat import keep_four_bit_trainable
from tests import tiny
from tests.cli.shell import areno as shell
from tests.export.published import edit, error, export, load, logits, publish, store, tensors, train

BLOCK = 48
"""It divides none of the tiny model's sizes, as 128 does not divide all of DeepSeek's."""


def in_fp8(source, twin):
    state, dense = tensors(publish(source, "qwen3_moe")), {}
    for name in [name for name in state if name.endswith("_proj.weight")]:
        rows, columns = state[name].shape
        scales = (1 + torch.rand(-(-rows // BLOCK), -(-columns // BLOCK))) / 512
        spread = torch.kron(scales, torch.ones(BLOCK, BLOCK))[:rows, :columns]
        values = (state[name] / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
        state |= {name: values, f"{name}_scale_inv": scales}
        dense[name] = values.float() * spread
    settings = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [BLOCK] * 2}
    write_both(source, state, twin, dense, settings)


def in_mxfp4(source, twin):
    state, dense = tensors(publish(source, "gpt_oss", intermediate_size=64)), {}
    for name in [name for name in state if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = state.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
        state |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        dense[name] = convert_moe_packed_tensors(blocks, scales)
    skipped = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    write_both(source, state, twin, dense, {"quant_method": "mxfp4", "modules_to_not_convert": skipped})


def write_both(source, state, twin, dense, settings):
    store(shutil.copytree(source, twin), tensors(source) | dense)
    store(source, state)
    edit(source / "config.json", quantization_config=settings)


def in_bnb(bits):
    def write(source, twin):
        options = {f"load_in_{bits}bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
        loading = {"quantization_config": BitsAndBytesConfig(**options), "dtype": torch.float32, "device_map": "cpu"}
        model = AutoModelForCausalLM.from_pretrained(publish(twin, "llama"), **loading)
        keep_four_bit_trainable(model)
        model.save_pretrained(shutil.copytree(twin, source))
        store(twin, model.dequantize(dtype=torch.float32).state_dict())

    return write


FORMATS = {"fp8": in_fp8, "mxfp4": in_mxfp4, "bnb-4bit": in_bnb(4), "bnb-8bit": in_bnb(8)}


def quantized(folder, form):
    FORMATS[form](folder / "model", folder / "twin")
    return logits(load(folder / "twin"))


@pytest.mark.parametrize("lora", [True, False], ids=["lora", "all weights"])
@pytest.mark.parametrize("form", FORMATS)
def test_it_trains_from_the_stored_values_and_exports_what_it_trained(tmp_path, form, lora):
    stored = quantized(tmp_path, form)
    # bitsandbytes' layers also round their inputs.
    tolerance = {"bnb-4bit": 1e-2, "bnb-8bit": 5e-2}.get(form, 1e-4) if lora else 1e-4
    run = train(tmp_path, lora=lora and {"experts": form in ("fp8", "mxfp4")})
    assert error(logits(areno.load(run, tuned=False, device="cpu")), stored) < tolerance
    trained = logits(areno.load(run, device="cpu"))
    assert error(trained, stored) > 0.2

    for folder in [export(run)] if lora else [export(run), run / "final"]:
        assert "quantization_config" not in (folder / "config.json").read_text()
        assert tensors(folder).keys() == tensors(tmp_path / "twin").keys()
        assert error(logits(load(folder)), trained) < tolerance
    if lora:
        config = json.loads((export(run, "--format", "adapter", to="adapter") / "adapter_config.json").read_text())
        assert config["base_model_name_or_path"] == str(tmp_path / "model")


def test_experts_that_were_not_trained_stay_in_mxfp4_unless_a_dtype_is_asked_for(tmp_path):
    quantized(tmp_path, "mxfp4")
    run = train(tmp_path)
    before, after = tensors(tmp_path / "model"), tensors(export(run))
    assert before.keys() == after.keys()
    assert all(
        torch.equal(x, before[name]) == ("self_attn" not in name or "_proj.weight" not in name)
        for name, x in after.items()
    )
    assert json.loads((tmp_path / "out" / "config.json").read_text())["quantization_config"]["quant_method"] == "mxfp4"

    dense = export(run, "--dtype", "float32", to="dense")
    assert error(logits(load(dense)), logits(areno.load(run, device="cpu"))) < 1e-4


@pytest.mark.parametrize(("form", "quantize"), [("fp8", "nf4"), ("bnb-4bit", "nf4")])
def test_it_can_be_quantized_for_training_too(tmp_path, form, quantize):
    quantized(tmp_path, form)
    run = train(tmp_path, model={"quantize": quantize})
    model = areno.load(run, device="cpu")
    assert any(type(layer).__name__ == "Linear4bit" for layer in model.modules())
    assert error(logits(load(export(run))), logits(model)) < 1e-2


@pytest.mark.parametrize("method", ["awq", "gptq", "compressed-tensors"])
@pytest.mark.parametrize("command", ["check", "train", "inspect"])
def test_other_formats_are_refused_with_the_way_out(tmp_path, command, method):
    (tmp_path / "recipe.yaml").write_text(json.dumps(tiny.recipe(tmp_path)))
    edit(tmp_path / "model" / "config.json", quantization_config={"quant_method": method, "bits": 4})
    status, _, err = shell(command, tmp_path / ("model" if command == "inspect" else "recipe.yaml"))
    assert status == 2
    assert f"quantized with {method}" in err and "model.quantize: nf4" in err
