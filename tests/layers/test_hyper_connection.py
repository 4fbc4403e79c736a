"""The three families' hyper-connections against stock transformers, beyond what the conformance test can show."""

import pytest
import torch

from areno.engine import packing_leak, patch, set_checkpointing
from areno.layers.streams.hyper_connection import starts_block
from areno.models.conformance import assert_same, loss_and_gradients, tiny_model

FAMILIES = ["deepseek_v4", "glm5_next", "hy_v4"]


def streams_kept(model, inputs):
    """How many tensors of the streams' shape a forward pass holds for the backward pass."""
    kept = {}

    def note(x):
        if x.shape[-2:] == (4, 64) and x.shape[:-2] == inputs["input_ids"].shape:
            kept[x.data_ptr()] = x
        return x

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        model(**inputs)
    return len(kept)


def tokens(model, count):
    ids = torch.randint(3, 512, (1, count), device=model.device)
    return {"input_ids": ids, "labels": ids}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.newest_triton
def test_kernels_train_as_stock_does(family, monkeypatch):
    model = tiny_model(family)
    inputs = tokens(model, 5)
    expected = loss_and_gradients(model, inputs)
    roles = list(patch(model).patched.values())
    layers = model.config.get_text_config().num_hidden_layers
    counts = [roles.count(role) for role in ("hyper-connection", "hyper-connected layer", "stream collapse")]
    assert counts == [2 * layers, layers, 1]
    monkeypatch.setenv("ARENO_BACKEND", "triton")
    assert_same(loss_and_gradients(model, inputs), expected)


def test_streams_are_kept_once_a_block():
    model = tiny_model("hy_v4", num_hidden_layers=9)
    inputs = tokens(model, 7)
    expected = loss_and_gradients(model, inputs)
    patch(model)
    assert [layer for layer in range(9) if starts_block(layer, 9)] == [1, 7]
    assert streams_kept(model, inputs) == 4  # of 19: those two, the model's first and the collapse's
    assert_same(loss_and_gradients(model, inputs), expected)
    for kept_layers in (0, 4):
        set_checkpointing(model, True, kept_layers=kept_layers)
        assert_same(loss_and_gradients(model, inputs), expected)


@pytest.mark.parametrize("family", ["deepseek_v4", "glm5_next"])
def test_packing_is_refused_where_other_layers_leak(family):
    model = tiny_model(family)
    patch(model)
    assert packing_leak(model)


def test_a_hook_on_a_site_is_honoured():
    model = tiny_model("deepseek_v4")
    inputs = tokens(model, 6)
    model.model.layers[1].ffn_hc.register_forward_hook(lambda _, __, out: (out[0] * 2, out[1].mT, out[2]))
    expected = loss_and_gradients(model, inputs)
    assert not patch(model).skipped
    assert_same(loss_and_gradients(model, inputs), expected)


def test_three_streams_stay_stock_and_the_report_says_why():
    model = tiny_model("deepseek_v4", hc_mult=3)
    inputs = tokens(model, 6)
    expected = loss_and_gradients(model, inputs)
    assert "2, 4 and 8 streams, and it has 3" in patch(model).skipped["model.layers.0.attn_hc"]
    assert_same(loss_and_gradients(model, inputs), expected)
