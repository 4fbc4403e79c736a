"""What is recomputed, how often, and that the gradients are those of stock transformers all the same."""

import gc
import weakref
from collections import Counter

import pytest
import torch

import areno
from areno.engine import set_checkpointing
from areno.layers import mlp
from areno.models.conformance import assert_same, loss_and_gradients, tiny_model
from areno.ops import stash

pytestmark = pytest.mark.newest_transformers


def row(device, length=21):
    ids = torch.randint(3, 512, (1, length), device=device)
    return {
        "input_ids": ids,
        "labels": ids,
        "position_ids": torch.arange(length, device=device)[None],
        "use_cache": False,
    }


@pytest.mark.parametrize("family", ["llama", "gemma4_text"])
def test_the_last_layers_are_not_recomputed(family, device):
    model, inputs, calls = tiny_model(family, lora=True), row(device), Counter()
    expected = loss_and_gradients(model, inputs)
    areno.patch(model)
    set_checkpointing(model, True, kept_layers=1)
    layers = model.get_decoder().layers
    for layer in layers:
        layer.self_attn.register_forward_pre_hook(lambda module, _: calls.update([module]))
    assert_same(loss_and_gradients(model, inputs), expected)
    assert list(calls.values()) == [2] * (len(layers) - 1) + [1]


@pytest.mark.parametrize("lora", [True, False])
def test_a_long_row_is_recomputed_a_tile_at_a_time_and_only_once(lora, device, monkeypatch):
    model, inputs, calls = tiny_model("llama", lora=lora), row(device), []
    expected = loss_and_gradients(model, inputs)
    areno.patch(model)
    set_checkpointing(model, "offload")
    monkeypatch.setattr(mlp, "TILE_TOKENS", 8)

    def note(_, arguments):
        calls.append(arguments[0].shape[1])
        if len(calls) <= 3:
            arguments[0].register_hook(lambda _: calls.append("backward"))

    model.get_decoder().layers[0].mlp.register_forward_pre_hook(note)
    assert_same(loss_and_gradients(model, inputs), expected)
    assert calls == [8, 8, 5, 5, "backward", 8, "backward", 8, "backward"]


@pytest.mark.parametrize("mode", [True, "offload"])
def test_attention_over_a_long_row_runs_once(mode, device, monkeypatch):
    from areno.ops.attention import kernels

    model, inputs, launches, stashes = tiny_model("llama", lora=True), row(device), [], weakref.WeakSet()
    expected = loss_and_gradients(model, inputs)
    areno.patch(model)
    set_checkpointing(model, mode, keeps_attention=True)

    class Counted:
        def __getitem__(self, grid, kernel=kernels.attention_forward):
            launches.append(grid)
            stashes.add(stash.current())
            return kernel[grid]

    monkeypatch.setenv("ARENO_BACKEND", "triton")
    monkeypatch.setattr(stash, "LONG_ROW", 16)
    monkeypatch.setattr(kernels, "attention_forward", Counted())
    gc.disable()
    try:
        assert_same(loss_and_gradients(model, inputs), expected)
        assert (len(launches), len(stashes)) == (len(model.get_decoder().layers), 0)
    finally:
        gc.enable()


@pytest.mark.gpu
def test_offloading_changes_no_bit_while_the_host_runs_ahead():
    model = tiny_model("llama", lora=True, num_hidden_layers=8, hidden_size=1024).bfloat16()
    inputs, results, held = row("cuda", 2 * stash.LONG_ROW), [], []
    areno.patch(model)
    for mode, keeps_attention in [(True, False), (True, True), ("offload", True), ("offload", True)]:
        set_checkpointing(model, mode, keeps_attention=keeps_attention)
        model.zero_grad()
        before = torch.cuda.memory_allocated()
        torch.cuda._sleep(10**9)
        loss = model(**inputs).loss
        held.append(torch.cuda.memory_allocated() - before)
        loss.backward()
        results.append([weight.grad.clone() for weight in model.parameters() if weight.requires_grad])
        torch.testing.assert_close(results[-1], results[0], rtol=0, atol=0)
    assert held[1] - held[3] >= 6 * 2 * stash.LONG_ROW * 1024 * 2
