"""Streams added to models that have none."""

import copy

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import areno
from areno.engine import packing_leak, patch, set_checkpointing
from areno.errors import InputError
from areno.models.adapters import add_lora
from areno.models.added_streams import FILE, add_streams, load_streams, save_streams
from areno.models.conformance import assert_same, loss_and_gradients, tiny_model
from tests import tiny
from tests.cli.shell import areno as shell


def some_model(model_type):
    if model_type != "gpt2":
        return tiny_model(model_type).eval()
    config = AutoConfig.for_model("gpt2", vocab_size=512, n_embd=32, n_layer=2, n_head=2, initializer_range=0.2)
    return AutoModelForCausalLM.from_config(config).eval()


def tokens(model, count=11):
    return torch.randint(3, 512, (2, count), device=model.device)


def mixing(model):
    return {name: parameter for name, parameter in model.named_parameters() if "_hc." in name}


def with_parted_streams(model, streams=4):
    add_streams(model, streams)
    for parameter in mixing(model).values():
        parameter.data += torch.randn_like(parameter) * (0.05 if parameter.ndim == 2 else 0.5)
    return model


@pytest.mark.parametrize(
    ("model_type", "streams", "sites"),
    [
        *[(model_type, 4, 4) for model_type in ("llama", "gemma2", "olmo2", "phi3", "granite", "mixtral", "gpt2")],
        ("qwen3", 2, 4),
        ("llama", 8, 4),
        ("gpt_neox", 4, 2),
    ],
)
def test_adding_streams_leaves_the_function(model_type, streams, sites):
    model = some_model(model_type)
    ids = tokens(model)
    options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": 3, "do_sample": False, "pad_token_id": 0}
    logits, generated = model(ids).logits, model.generate(ids, **options)
    add_streams(model, streams)
    assert len(mixing(model)) == 3 * sites
    torch.testing.assert_close(model(ids).logits, logits, atol=2e-5, rtol=1e-5)
    assert torch.equal(model.generate(ids, **options), generated)


def test_a_layer_that_only_looks_familiar_gets_one_site():
    class Doubled(type(tiny_model("llama").model.layers[0])):
        def forward(self, hidden_states, **kwargs):
            return 2 * super().forward(hidden_states, **kwargs)

    model = some_model("llama")
    model.model.layers[1].__class__ = Doubled
    ids = tokens(model)
    logits = model(ids).logits
    add_streams(model, 4)
    assert [hasattr(layer, "layer_hc") for layer in model.model.layers] == [False, True]
    torch.testing.assert_close(model(ids).logits, logits, atol=2e-5, rtol=1e-5)


def test_the_streams_part_under_training():
    model = tiny_model("llama", lora=True)
    add_streams(model, 4)
    ids, optimizer = tokens(model), torch.optim.SGD(mixing(model).values(), lr=1.0)

    def spread():
        return model(ids, output_hidden_states=True).hidden_states[1].std(-2).mean()

    assert spread() < 1e-6
    model(ids, labels=ids).loss.backward()
    optimizer.step()
    assert spread() > 1e-3


def test_a_layer_is_the_published_formula():
    model = with_parted_streams(tiny_model("llama", num_hidden_layers=3).double())
    layer, X = model.model.layers[1], torch.randn(1, 5, 4, 64, dtype=torch.float64, device=model.device)
    tables = model.model.rotary_emb(X, torch.arange(5, device=X.device)[None])
    stock = tiny_model("deepseek_v4", hc_eps=1e-10, rms_norm_eps=1e-6).model.layers[0].attn_hc

    def site(parameters, sublayer, X):
        stock.load_state_dict(parameters.state_dict())
        post, comb, u = stock(X)
        return post[..., None] * sublayer(u)[..., None, :] + comb.double().mT @ X

    expected = site(layer.attn_hc, lambda u: layer.self_attn(layer.input_layernorm(u), tables, None)[0], X)
    expected = site(layer.ffn_hc, lambda u: layer.mlp(layer.post_attention_layernorm(u)), expected)
    torch.testing.assert_close(layer(X, position_embeddings=tables), expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("lora", [True, False])
def test_patching_packing_and_checkpointing_change_nothing(lora):
    model = with_parted_streams(tiny_model("llama", lora=lora, num_hidden_layers=4))
    inputs = {"input_ids": (ids := tokens(model)), "labels": ids}
    set_checkpointing(model, True)
    expected = loss_and_gradients(model, inputs)
    assert mixing(model).keys() < expected.keys()
    set_checkpointing(model, False)
    assert not patch(model).skipped
    assert packing_leak(model) is None
    assert_same(loss_and_gradients(model, inputs), expected)


def test_saved_streams_load_under_another_wrapper(tmp_path):
    model, plain = with_parted_streams(some_model("llama"), 2), some_model("llama")
    assert save_streams(model.state_dict(), tmp_path).keys() == plain.state_dict().keys()
    wrapped = add_lora(plain)
    load_streams(wrapped, tmp_path)
    ids = tokens(model)
    assert torch.equal(wrapped(ids).logits, copy.deepcopy(model)(ids).logits)

    with pytest.raises(InputError, match="another model, or with another number of streams"):
        load_streams(with_parted_streams(some_model("llama")), tmp_path)
    (tmp_path / FILE).write_bytes(b"cut short")
    with pytest.raises(InputError, match="cannot read the streams' mixing parameters"):
        load_streams(model, tmp_path)


def test_models_that_cannot_take_streams_are_refused():
    with pytest.raises(InputError, match="has them already"):
        add_streams(tiny_model("hy_v4"), 4)
    patch(model := tiny_model("llama"))
    with pytest.raises(InputError, match="before the model is patched"):
        add_streams(model, 4)


@pytest.mark.parametrize(("lora", "init"), [({}, "pretrained"), (False, "pretrained"), (False, "random")])
def test_a_run_trains_saves_and_loads_its_streams(tmp_path, lora, init):
    model = {"hyper_connections": {"streams": 4}, "init": init}
    run = areno.train(tiny.recipe(tmp_path, model=model, lora=lora, train={"steps": 3}))
    losses = tiny.metrics(run, "eval_loss")
    assert losses[-1] < losses[0]

    tuned, started = mixing(areno.load(run)), mixing(areno.load(run, tuned=False))
    assert tuned and all(not torch.equal(x, y) for x, y in zip(tuned.values(), started.values(), strict=True))
    source = {"adapter" if lora is not False else "name": str(run / "final"), "init": "pretrained"}
    again = tiny.recipe(tmp_path, model=model | source, lora=lora, train={"steps": 1}, output=str(tmp_path / "again"))
    assert tiny.metrics(areno.train(again), "eval_loss")[0] == pytest.approx(losses[-1], abs=1e-5)

    status, _, message = shell("export", run, "--to", tmp_path / "exported")
    assert status == 2 and "hyper-connection streams" in message
    assert not (tmp_path / "exported").exists()
