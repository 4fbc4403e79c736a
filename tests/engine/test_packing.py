"""The start-up check for leaks between packed documents: it finds planted faults, and passes clean models."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import areno
from areno.engine import packing_leak
from areno.layers.role import can_bypass
from areno.models.conformance import tiny_model
from tests import tiny

in_every_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)

CARRIES, DIFFERS = "from one packed document into the next", "the result that it gives alone"


def mamba(layers, dtype, device):
    """Random layers this wide amplify rounding: after 48 of them, bfloat16 has little in common with float32."""
    sizes = {"hidden_size": 128, "num_heads": 8, "head_dim": 32, "state_size": 16, "n_groups": 1, "chunk_size": 16}
    config = AutoConfig.for_model("mamba2", vocab_size=512, num_hidden_layers=layers, initializer_range=0.3, **sizes)
    model = AutoModelForCausalLM.from_config(config).to(device, dtype)
    assert not areno.patch(model).skipped
    return model


def plant(module, fault):
    return module.register_forward_hook(lambda module, args, output: fault(output))


def by_place_in_the_row(y):
    return y * (1 + 0.002 * torch.arange(y.shape[1], device=y.device)[:, None]).to(y)


@in_every_dtype
@pytest.mark.parametrize(
    ("fault", "verdict"),
    [
        pytest.param(lambda y: y + 1e-4 * y.roll(1, 1), CARRIES, id="a leak far below rounding"),
        pytest.param(lambda y: y + 0.04 * y.roll(1, 1).detach(), DIFFERS, id="a leak into one token, with no gradient"),
        pytest.param(by_place_in_the_row, DIFFERS, id="positions that do not restart"),
    ],
)
def test_a_faint_fault_in_one_block_is_found(fault, verdict, dtype):
    model = tiny_model("llama", num_hidden_layers=12).to(dtype)
    areno.patch(model)
    assert packing_leak(model) is None
    plant(model.model.layers[7].mlp, fault)
    assert verdict in packing_leak(model)


@in_every_dtype
def test_48_layers_of_mamba_pass_and_one_faulty_layer_among_them_is_found(dtype, device):
    model = mamba(48, dtype, device)
    assert packing_leak(model) is None
    with plant(model.backbone.layers[30].mixer, lambda y: y + 1e-3 * y.roll(1, 1)):
        assert CARRIES in packing_leak(model)
    with plant(model.backbone.layers[30].mixer, by_place_in_the_row):
        assert "backbone.layers.30.mixer is 3." in packing_leak(model)


def test_a_strong_decay_is_no_leak(device):
    model = mamba(4, torch.bfloat16, device)
    for layer in model.backbone.layers:
        layer.mixer.A_log.data += 5
    assert packing_leak(model) is None


@in_every_dtype
def test_a_model_that_ignores_position_ids_is_found(dtype):
    model = tiny.model("gpt2", max_position_embeddings=136).to(dtype)
    model.transformer.wpe.register_forward_pre_hook(lambda module, args: torch.arange(args[0].shape[1])[None])
    assert DIFFERS in packing_leak(model)


def test_a_model_with_few_positions_can_be_checked():
    assert packing_leak(tiny.model("gpt2", max_position_embeddings=128)) is None


def test_the_check_runs_the_fused_layers_and_leaves_nothing_behind():
    model = tiny_model("llama", lora=True).bfloat16()
    areno.patch(model)
    layer, fused = model.get_base_model().model.layers[0], []
    bypassed = [layer.post_attention_layernorm, layer.self_attn.q_proj, layer.mlp.gate_proj, layer.mlp.act_fn]
    with layer.register_forward_pre_hook(lambda *_: fused.extend(map(can_bypass, bypassed))):
        assert packing_leak(model) is None
    assert fused == [True] * 8
    assert all(map(can_bypass, model.modules()))
    assert {(weight.dtype, weight.grad) for weight in model.parameters()} == {(torch.bfloat16, None)}
