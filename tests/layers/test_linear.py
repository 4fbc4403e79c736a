"""Whatever PEFT or a quantizer makes of a linear layer, the fused layers give what calling it gives."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import areno
from areno.layers import mlp
from areno.layers.linear import frozen_projection
from areno.models.conformance import assert_same, loss_and_gradients, tiny_model
from areno.models.quantize import quantize_fp8
from tests.ops.accuracy import relative_error


@pytest.fixture
def batch(device):
    ids = torch.randint(3, 512, (2, 19), device=device)
    return {"input_ids": ids, "labels": ids}


def adapted(model, **options):
    options = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False} | options
    return get_peft_model(model, LoraConfig(**options)).train()


def assert_patch_changes_nothing(model, batch):
    torch.manual_seed(0)
    expected = loss_and_gradients(model, batch)
    assert not areno.patch(model).skipped
    torch.manual_seed(0)
    assert_same(loss_and_gradients(model, batch), expected)


@pytest.mark.parametrize(
    "options",
    [
        {"use_dora": True},
        {"use_rslora": True},
        {"lora_dropout": 0.3},
        {"lora_bias": True, "target_modules": ["q_proj", "k_proj"]},
        {"bias": "all"},
        {"target_modules": ["q_proj", "v_proj", "up_proj"]},
        {"rank_pattern": {"k_proj": 2, "gate_proj": 7}, "alpha_pattern": {"v_proj": 3}},
        {"target_modules": ["o_proj", "lm_head", "embed_tokens"]},
        {"modules_to_save": ["lm_head", "input_layernorm"]},
        {"trainable_token_indices": [5, 9]},
    ],
    ids=lambda options: "-".join(options),
)
def test_pefts_options_are_honoured(options, batch):
    assert_patch_changes_nothing(adapted(tiny_model("qwen2"), **options), batch)


def test_several_disabled_and_merged_adapters_are_honoured(batch):
    model = adapted(tiny_model("llama"))
    model.add_adapter("other", LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False))
    model.base_model.set_adapter(["default", "other"])

    def losses():
        both = model(**batch).loss
        with model.disable_adapter():
            none = model(**batch).loss
        model.merge_adapter()
        merged = model(**batch).loss
        model.unmerge_adapter()
        return torch.stack([both, none, merged])

    expected = losses()
    areno.patch(model)
    torch.testing.assert_close(losses(), expected)


def test_long_inputs_go_through_the_mlp_in_tiles(batch, monkeypatch):
    monkeypatch.setattr(mlp, "TILE_TOKENS", 16)
    assert_patch_changes_nothing(tiny_model("llama", lora=True), batch)


def test_four_bit_weights_are_fused(batch, device, tmp_path, monkeypatch):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    monkeypatch.setattr(bitsandbytes.nn.modules, "has_avx512bf16", lambda: True)  # the probe must not repack them
    tiny_model("qwen2").save_pretrained(tmp_path)
    options = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    model = adapted(
        AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=options, device_map={"": device})
    )
    assert_patch_changes_nothing(model, batch)
    layer = model.get_base_model().model.layers[0].mlp
    assert type(frozen_projection(layer.gate_proj, layer.up_proj).weight).__name__ == "FourBit"


def test_fp8_stays_near_the_exact_gradient(batch):
    exact, model = tiny_model("llama", lora=True), tiny_model("llama", lora=True)
    quantize_fp8(model)
    assert not areno.patch(model).skipped
    base = model.get_base_model()
    assert base.model.layers[0].mlp.up_proj.base_layer.weight.dtype == torch.float8_e4m3fn
    assert base.lm_head.weight.dtype == torch.float32
    actual, expected = (torch.cat([x.flatten() for x in loss_and_gradients(m, batch).values()]) for m in (model, exact))
    assert relative_error(actual[0], expected[0]) < 0.01
    assert torch.cosine_similarity(actual[1:], expected[1:], 0) > 0.95
