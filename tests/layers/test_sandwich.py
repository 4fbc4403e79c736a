"""Gemma 4's layers against transformers' own."""

import pytest
import torch

import areno
from areno.engine.checkpointing import set_checkpointing
from areno.engine.packing import packing_leak
from areno.models.conformance import assert_same, loss_and_gradients, tiny_model

DENSE = {"enable_moe_block": False}

pytestmark = pytest.mark.filterwarnings("ignore:target_parameters")  # the experts', which a dense model has not


def batch(device):
    ids = torch.randint(3, 512, (1, 40), device=device)
    return {"input_ids": ids, "labels": ids, "position_ids": torch.arange(40, device=device)[None]}


@pytest.mark.parametrize("mode", [True, "offload"])
@pytest.mark.parametrize("lora", [False, True])
def test_gradients_reach_shared_keys_and_values_under_checkpointing(lora, mode, device):
    model, inputs = tiny_model("gemma4_text", lora=lora, **DENSE), batch(device)
    expected = loss_and_gradients(model, inputs)
    assert not areno.patch(model).skipped
    set_checkpointing(model, mode)
    assert_same(loss_and_gradients(model, inputs), expected)


def test_lora_on_the_kernels_trains_as_in_stock(device, monkeypatch):
    layers = {"num_hidden_layers": 2, "layer_types": ["full_attention"] * 2, "num_kv_shared_layers": 1}
    model, inputs = tiny_model("gemma4_text", lora=True, **DENSE, **layers), batch(device)
    expected = loss_and_gradients(model, inputs)
    areno.patch(model)
    monkeypatch.setenv("ARENO_BACKEND", "triton")
    assert_same(loss_and_gradients(model, inputs), expected)


def test_rounding_through_a_deep_stack_is_not_taken_for_a_fault():
    """Its scores are not scaled down, so in bfloat16 two right implementations part ways within a few layers."""
    layers = {"num_hidden_layers": 24, "layer_types": ["sliding_attention", "full_attention"] * 12}
    model = tiny_model("gemma4_text", **DENSE, **layers).bfloat16()
    assert not areno.patch(model).skipped
    assert packing_leak(model) is None
