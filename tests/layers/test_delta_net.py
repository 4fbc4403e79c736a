"""The Gated DeltaNet mixer against transformers' own."""

import pytest
import torch

import areno
from areno.engine.packing import packing_leak
from areno.models.conformance import assert_same, loss_and_gradients, tiny_model

LENGTHS = (2, 25)
ONE_MIXER = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}


def documents_and_their_row(device):
    """Calls on each document alone, and one on the packed row, whose losses add up alike."""
    documents = torch.randint(3, 512, (1, sum(LENGTHS)), device=device).split(LENGTHS, 1)
    alone = [{"input_ids": ids, "labels": ids, "num_items_in_batch": 1} for ids in documents]
    ids, positions = torch.cat(documents, 1), torch.cat([torch.arange(n, device=device) for n in LENGTHS])[None]
    labels = ids.masked_fill(positions == 0, -100)
    return alone, {"input_ids": ids, "labels": labels, "position_ids": positions, "num_items_in_batch": 1}


@pytest.fixture(autouse=True)
def _true_float32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.mark.newest_triton
@pytest.mark.parametrize(("family", "lora"), [("qwen3_5_text", False), ("qwen3_next", True)])
def test_a_packed_row_on_the_kernels_trains_as_its_documents_do_in_stock(family, lora, device, monkeypatch):
    model, (alone, packed) = tiny_model(family, lora=lora, **ONE_MIXER), documents_and_their_row(device)
    expected = loss_and_gradients(model, *alone)
    assert not areno.patch(model).skipped
    monkeypatch.setenv("ARENO_BACKEND", "triton")
    assert_same(loss_and_gradients(model, packed), expected)


def test_a_hook_on_the_norm_is_honoured(device):
    model, (alone, packed) = tiny_model("qwen3_5_text", **ONE_MIXER), documents_and_their_row(device)
    model.model.layers[0].linear_attn.norm.register_forward_hook(lambda module, args, y: 3 * y)
    expected = loss_and_gradients(model, *alone)
    areno.patch(model)
    assert_same(loss_and_gradients(model, packed), expected)


def test_the_report_names_a_head_that_no_kernel_takes():
    model = tiny_model("qwen3_5_text", linear_value_head_dim=160, **ONE_MIXER)
    assert "heads of 160 take the PyTorch path; the kernels stop at 128" in str(areno.patch(model))
    assert packing_leak(model) is None
