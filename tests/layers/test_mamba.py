"""What the conformance test does not ask of the Mamba-2 families."""

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

import areno
from areno.engine import packing_leak
from areno.errors import InputError
from areno.models.adapters import add_lora, check_adapters, load_adapter
from areno.models.conformance import assert_same, loss_and_gradients, tiny_model
from areno.recipe import load_recipe
from tests import tiny

FAMILIES = ["mamba2", "bamba", "zamba2", "falcon_h1", "nemotron_h", "granitemoehybrid"]


@pytest.fixture(autouse=True)
def _true_float32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def tokens(model, *shape):
    return torch.randint(3, 512, shape, device=model.device)


def mixers(model):
    return [module for module in model.modules() if hasattr(module, "A_log")]


def fused(model):
    with pytest.MonkeyPatch.context() as environment:
        environment.setenv("ARENO_BACKEND", "auto")  # the interpreter would spend seconds on the probes
        assert not areno.patch(model).skipped
    return model


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_the_scan_matters_in_the_tiny_model(family):
    model = tiny_model(family)
    ids = tokens(model, 1, 40)
    before = model(input_ids=ids).logits
    for mixer in mixers(model):
        assert mixer.n_groups > 1
        mixer.A_log += 20  # the state forgets at once
    assert (model(input_ids=ids).logits - before).norm() > 0.01 * before.norm()


@pytest.mark.parametrize("family", FAMILIES)
def test_lora_on_both_projections_trains_loads_and_merges(family, tmp_path):
    model = fused(add_lora(tiny_model(family), targets=["in_proj", "out_proj"], init_lora_weights=False))
    ids = tokens(model, 2, 20)
    model(input_ids=ids, labels=ids).loss.backward()
    for mixer in mixers(model):
        assert all(layer.lora_B["default"].weight.grad.any() for layer in (mixer.in_proj, mixer.out_proj))

    expected = {"logits": model.eval()(input_ids=ids).logits.detach()}
    model.save_pretrained(tmp_path)
    merged = load_adapter(tiny_model(family), tmp_path).merge_and_unload().eval()
    assert merged.config.model_type == family
    assert_same({"logits": merged(input_ids=ids).logits.detach()}, expected)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("mamba2", {"num_hidden_layers": 1, "use_conv_bias": False, "use_bias": True}),
        ("falcon_h1", {"mamba_rms_norm": False}),
        ("falcon_h1", {"mamba_norm_before_gate": True}),
    ],
)
def test_variants_on_both_paths_with_left_padding(backend, family, config):
    model = tiny_model(family, **config)
    ids = tokens(model, 2, 11)
    mask = torch.ones_like(ids)
    mask[0, :4] = 0
    inputs = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask.roll(1, 1) == 0, -100)}
    expected = loss_and_gradients(model, inputs)
    assert_same(loss_and_gradients(fused(model), inputs), expected)


def test_packed_rows_under_checkpointing_equal_their_documents(backend):
    model = tiny_model("mamba2", lora=True, num_hidden_layers=1)
    documents = tokens(model, 1, 40).split([2, 3, 35], 1)
    calls = [{"input_ids": ids, "labels": ids, "num_items_in_batch": 37} for ids in documents]
    expected = loss_and_gradients(model, *calls)
    fused(model).gradient_checkpointing_enable({"use_reentrant": False})
    ids = torch.cat(documents, 1)
    positions = torch.cat([torch.arange(document.shape[1]) for document in documents])[None].to(ids.device)
    packed = {"input_ids": ids, "position_ids": positions, "labels": ids.masked_fill(positions == 0, -100)}
    assert_same(loss_and_gradients(model, packed), expected)


@torch.no_grad()
def test_rows_of_one_token(backend):
    model = tiny_model("mamba2", num_hidden_layers=1)
    ids = tokens(model, 2, 1)
    expected = {"logits": model(input_ids=ids).logits}
    assert_same({"logits": fused(model)(input_ids=ids).logits}, expected)


def test_a_hook_on_the_norm_is_honoured_and_nothing_leaks():
    model = tiny_model("mamba2")
    assert packing_leak(model)
    ids = tokens(model, 1, 9)
    mixers(model)[0].norm.register_forward_hook(lambda module, args, output: -output)
    expected = loss_and_gradients(model, {"input_ids": ids, "labels": ids})
    assert_same(loss_and_gradients(fused(model), {"input_ids": ids, "labels": ids}), expected)
    assert packing_leak(model) is None


def test_an_adapter_that_an_unfused_mixer_skips_is_an_error():
    """As under mamba_ssm's fused path, which is handed `out_proj.weight`."""
    model = tiny_model("bamba", lora=True)
    out_proj = mixers(model)[0].out_proj
    out_proj.forward = out_proj.base_layer.forward
    model(input_ids=tokens(model, 1, 9)).logits.sum().backward()
    with pytest.raises(InputError, match=r"mamba\.out_proj .* engine\.patch"):
        check_adapters(model)


def test_a_z_loss_keeps_bambas_own_head():
    assert "z-loss" in areno.patch(tiny_model("bamba", z_loss_coefficient=1e-4)).skipped[""]


def test_the_published_hybrids_recipe_on_a_tiny_model(tmp_path):
    tiny_model("falcon_h1").save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    settings = [
        f"model={tmp_path}/model",
        f"output={tmp_path}/run",
        "train.steps=3",
        "train.samples=0",
        "data.eval=2e-2",
    ]
    run = areno.train(load_recipe("hybrid", overrides=settings))
    first, last = tiny.metrics(run, "eval_loss")
    assert last < first
    plain = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tmp_path / "model"), run / "final")
    for model in areno.load(run), plain:
        assert all(mixer.in_proj.lora_B["default"].weight.any() for mixer in mixers(model))


def test_a_hybrid_from_scratch_follows_stock_transformers(tmp_path):
    tiny.tokenizer().save_pretrained(tmp_path / "tokenizer")
    settings = [f"model.name={tmp_path}/tokenizer", "model.dtype=float32", "model.config.vocab_size=320"]
    settings += ["train.steps=4", "train.batch_size=2", "train.samples=0", "data.eval=1e-2"]
    ours, stock = (
        tiny.metrics(areno.train(load_recipe("hybrid-scratch", overrides=[*settings, *own])))
        for own in ([f"output={tmp_path}/ours"], [f"output={tmp_path}/stock", "engine.patch=false"])
    )
    assert ours == pytest.approx(stock, abs=1e-3)
    assert ours[-1] < ours[0]


def test_a_mixer_trains_under_torch_compile(backend):
    model = tiny_model("mamba2")
    mixer, hidden = mixers(model)[0], torch.randn(1, 20, model.config.hidden_size, device=model.device)

    def results(forward):
        out = forward(hidden)
        return {"output": out.detach(), "d A_log": torch.autograd.grad(out.square().sum(), mixer.A_log)[0]}

    expected = results(mixer)
    fused(model)
    assert_same(results(torch.compile(mixer, backend="aot_eager")), expected)
