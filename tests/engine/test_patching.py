"""What `areno.patch` promises beyond the maths: the probe, the report, and stepping aside."""

import copy
import inspect
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel
from transformers.models.llama import modeling_llama

import areno
from areno.engine import packing_leak, set_checkpointing
from areno.engine.registry import plugins
from areno.layers import Head, RMSNorm
from areno.models.adapters import add_lora, check_adapters
from areno.models.conformance import assert_same, loss_and_gradients, tiny_model
from areno.ops.attention import causal_attention


@pytest.fixture
def batch(device):
    ids = torch.randint(3, 512, (2, 19), device=device)
    return {"input_ids": ids, "labels": ids}


def with_plugin(monkeypatch, model_type, **changes):
    monkeypatch.setitem(plugins(), model_type, replace(plugins()[model_type], **changes))


def test_the_report_names_each_module_by_its_path():
    model = tiny_model("llama", lora=True)
    patch = areno.patch(model)
    assert patch.patched["base_model.model.model.layers.1.mlp"] == "gated MLP"
    assert patch.patched["base_model.model"] == "loss head"
    assert "5 x RMS norm" in str(patch)


def test_the_probe_does_not_advise_installing_kernels_that_training_never_calls():
    code = "import areno, areno.models.conformance as c; print(areno.patch(c.tiny_model('qwen3_5_text')))"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)  # it warns once
    assert "Gated DeltaNet" in done.stdout and "install" not in done.stderr


def test_a_model_without_a_plugin_is_left_alone_and_the_report_says_so():
    model = GPT2LMHeadModel(GPT2Config(n_embd=16, n_layer=1, n_head=2, vocab_size=99))
    patch = areno.patch(model)
    assert (patch.patched, patch.capturable) == ({}, False)
    assert "there is no plugin for gpt2" in str(patch)
    assert packing_leak(model) is None


def test_what_is_no_transformers_model_is_refused():
    with pytest.raises(TypeError, match="expected a transformers or PEFT model, got Linear"):
        areno.patch(torch.nn.Linear(2, 2))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_probe_turns_down_a_wrong_formula(dtype, monkeypatch):
    wrong = {**plugins()["granite"].roles, "GraniteRMSNorm": RMSNorm(offset=1.0)}
    with_plugin(monkeypatch, "granite", roles=wrong, head=Head())
    patch = areno.patch(tiny_model("granite").to(dtype))
    assert "the probe found output 0" in patch.skipped["model.norm"]
    assert "the probe found" in patch.skipped[""]
    assert patch.patched["model.layers.0.mlp"] == "gated MLP"


@pytest.mark.parametrize(("bias", "loses_queries"), [(3.0, False), (0.0, True)])
def test_the_probe_tells_flash_attentions_rounding_from_a_lost_gradient(bias, loses_queries, monkeypatch):
    """gpt-oss's own attention is eager. Large biases make its tokens alike."""

    def attend(q, *others, **options):
        with monkeypatch.context() as kernels:
            kernels.setenv("ARENO_BACKEND", "triton")
            return causal_attention(q.detach() + 0 * q if loses_queries else q, *others, **options)

    monkeypatch.setattr("areno.layers.attention.roles.causal_attention", attend)
    model = tiny_model("gpt_oss", num_hidden_layers=2).bfloat16()
    for name, weight in model.named_parameters():
        weight.requires_grad_(name.endswith("_proj.weight"))
        if name.endswith("_proj.bias"):
            weight.fill_(bias)
    assert list(areno.patch(model).skipped) == ["model"] * loses_queries


def test_the_probe_sees_a_library_change_and_packing_still_holds(monkeypatch, batch):
    monkeypatch.setattr(modeling_llama, "rotate_half", lambda x: x.flip(-1))
    model = tiny_model("llama")
    expected = loss_and_gradients(model, batch)
    assert set(areno.patch(model).skipped) == {"model.layers.0.self_attn", "model.layers.1.self_attn"}
    assert_same(loss_and_gradients(model, batch), expected)
    assert packing_leak(model) is None


def test_patching_leaves_modes_gradients_and_the_random_state_alone():
    model = tiny_model("llama", attention_dropout=0.1)
    model.model.layers[0].eval()
    modes, state = [module.training for module in model.modules()], torch.get_rng_state()
    with torch.no_grad():
        patch = areno.patch(model)
    assert (patch.skipped, patch.capturable) == ({}, False)  # attention dropout needs the host
    assert [module.training for module in model.modules()] == modes
    assert torch.equal(torch.get_rng_state(), state)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_lora_added_after_the_patch_is_fused_and_trains(batch):
    stock, fused = tiny_model("llama"), tiny_model("llama")
    areno.patch(fused)
    results = []
    for model in (stock, fused):
        torch.manual_seed(0)
        model = add_lora(model, rank=4, init_lora_weights=False)
        results.append(loss_and_gradients(model, batch))
        check_adapters(model)
    assert_same(*results)


def test_an_adapter_without_a_gradient_is_an_error(batch):
    model = tiny_model("llama", lora=True)
    areno.patch(model)
    loss_and_gradients(model, batch)
    model.get_submodule("base_model.model.model.layers.0.mlp.up_proj.lora_B.default").weight.grad = None
    with pytest.raises(RuntimeError, match=r"layers\.0\.mlp\.up_proj got no gradient"):
        check_adapters(model)


def test_a_misspelt_target_is_named():
    with pytest.raises(areno.InputError, match=r"no layer 'qproj'\. Did you mean q_proj"):
        add_lora(tiny_model("llama"), targets=["v_proj", "qproj"])


@pytest.mark.parametrize(
    "path",
    ["lm_head", "model.layers.0.mlp.up_proj", "model.layers.0.mlp.act_fn", "model.layers.1.self_attn.k_norm",
     "model.layers.1.self_attn.v_proj.lora_A.default", "model.layers.0.post_attention_layernorm"],
)  # fmt: skip
def test_a_hook_added_after_the_patch_is_honoured(path, batch):
    stock, fused = tiny_model("qwen3", lora=True), tiny_model("qwen3", lora=True)
    areno.patch(fused)
    for model in (stock, fused):
        model.get_base_model().get_submodule(path).register_forward_hook(lambda module, args, y: 1.5 * y)
    assert_same(loss_and_gradients(fused, batch), loss_and_gradients(stock, batch))


def test_a_foreign_forward_is_kept():
    model = tiny_model("llama")
    mlp = model.model.layers[0].mlp
    mlp.forward = foreign = lambda x: 2 * x
    patch = areno.patch(model)
    assert "something else has replaced its forward" in patch.skipped["model.layers.0.mlp"]
    patch.undo()
    assert mlp.forward is foreign


def test_copies_saving_and_a_second_patch_work(batch, tmp_path):
    model = tiny_model("qwen3")
    signature, expected = inspect.signature(model.forward), loss_and_gradients(model, batch)
    areno.patch(model)
    assert not areno.patch(model).skipped
    assert inspect.signature(model.forward) == signature
    model.save_pretrained(tmp_path)
    twin = copy.deepcopy(model)
    torch.nn.init.zeros_(model.model.layers[0].mlp.up_proj.weight)
    assert_same(loss_and_gradients(twin, batch), expected)
    reloaded = AutoModelForCausalLM.from_pretrained(tmp_path).to(model.device).train()
    assert_same(loss_and_gradients(reloaded, batch), expected)


def test_training_builds_no_logits_and_honours_num_items_in_batch(batch):
    model = tiny_model("llama")
    expected = model(**batch, num_items_in_batch=100).loss
    areno.patch(model)
    outputs = model(**batch, num_items_in_batch=100)
    assert outputs.logits is None
    torch.testing.assert_close(outputs.loss, expected)
    assert model.eval()(**batch).logits.shape == (2, 19, 512)


def test_a_request_for_a_cache_does_not_make_packed_rows_leak(batch):
    model, ids = tiny_model("llama").eval(), batch["input_ids"]
    expected = model(ids).logits
    areno.patch(model)
    positions = torch.arange(19, device=ids.device)[None]
    packed = model(ids.view(1, -1), position_ids=positions.repeat(1, 2), use_cache=True)
    torch.testing.assert_close(packed.logits.view_as(expected), expected, rtol=1e-4, atol=1e-4)
    assert model(ids, position_ids=positions).past_key_values.get_seq_length() == 19


@pytest.mark.parametrize("mode", [True, pytest.param("offload", marks=pytest.mark.gpu)])
def test_checkpointing_changes_nothing(mode, batch):
    model = tiny_model("llama", lora=True)
    packed = {name: x.view(1, -1) for name, x in batch.items()}
    packed |= {"position_ids": torch.arange(19, device=model.device).repeat(1, 2), "use_cache": False}
    expected = loss_and_gradients(model, packed)
    areno.patch(model)
    set_checkpointing(model, mode)
    calls = []
    model.get_decoder().layers[0].self_attn.register_forward_pre_hook(lambda *_: calls.append(1))
    assert_same(loss_and_gradients(model, packed), expected)
    assert len(calls) == 2


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen3", "bamba"])
def test_compiled_layers_give_the_same_gradients(batch, family):
    model = tiny_model(family, lora=True)
    batch = batch | {"position_ids": torch.arange(19, device="cuda")[None]}
    expected = loss_and_gradients(model, batch)
    areno.patch(model)
    model.compile()
    assert_same(loss_and_gradients(model, batch), expected)
