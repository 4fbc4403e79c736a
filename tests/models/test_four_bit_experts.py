"""Models whose routed experts are in 4 bits. The truth is stock transformers on the dequantized weights."""

import json
import shutil

import pytest
import torch
from peft import PeftModel
from torch.overrides import TorchFunctionMode
from transformers import CONFIG_MAPPING

import areno
from areno.data import load_tokenizer, prepare
from areno.engine.registry import plugins
from areno.layers.four_bit_experts import FourBitExperts, four_bit_experts_in
from areno.layers.role import role_of
from areno.models.base import base_model
from areno.models.load import trainable_model
from areno.models.saved import SavedModel
from areno.ops.experts.four_bit import to_nf4
from areno.recipe import load_recipe
from areno.trainer.estimate import estimate_run
from tests import tiny
from tests.export.published import error, export, load, logits, publish, store, tensors, train
from tests.export.test_quantized import quantized
from tests.trainer.runs import assert_identical, record
from tests.trainer.test_loop import data_of, stock_loss

NF4 = {"quantize": "nf4"}
WIDTHS = {"qwen3_moe": {"moe_intermediate_size": 64}, "gpt_oss": {"intermediate_size": 96}}
"""Qwen's experts are stored one by one. gpt-oss's are stacked and transposed, and here have blocks of 32."""


def in_nf4(model):
    """Stock transformers' model, with the values that NF4 gives its experts."""
    for name, weight in model.named_parameters():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            rows = weight.data.mT if model.config.model_type == "gpt_oss" else weight.data
            rows.copy_(to_nf4(rows.bfloat16()).unpacked())
    return model


def stock_twin(folder, form):
    """Writes `folder/model`, and loads in stock transformers what training makes of it."""
    if form == "mxfp4":
        quantized(folder, form)
        return load(folder / "twin")
    publish(folder / "model", "qwen3_moe", **WIDTHS["qwen3_moe"])
    rounded = export(
        train(folder, model=NF4 | {"quantize_experts": False}, train={"steps": 1, "lr": 1e-12}), "--dtype", "float32"
    )
    shutil.rmtree(folder / "run")
    return in_nf4(load(rounded))


@pytest.mark.parametrize(("form", "patch"), [("nf4", True), ("mxfp4", True), ("mxfp4", False)])
def test_the_loss_curve_follows_stock_transformers_and_peft(tmp_path, device, form, patch):
    stock = stock_twin(tmp_path, form)
    settings = {"steps": 6, "lr": 0.1, "optimizer": "sgd", "schedule": "constant", "shuffle": False}
    sections = {"model": NF4 if form == "nf4" else {}, "lora": {"experts": True}, "engine": {"patch": patch}}
    start = areno.train(tiny.recipe(tmp_path, output=str(tmp_path / "start"), train={"steps": 1}, **sections))
    sections["model"] = sections["model"] | {"adapter": str(start / "final")}
    run = areno.train(tiny.recipe(tmp_path, train=settings | {"checkpointing": True}, **sections))
    assert not record(run)["patch"]["skipped"] and record(run)["plan"]["packing"] >= patch
    assert record(run)["parameters"] - record(run)["trainable_parameters"] == stock.num_parameters()

    model, rows, expected = (
        PeftModel.from_pretrained(stock, start / "final", is_trainable=True),
        [*data_of(run).train],
        [],
    )
    update = torch.optim.SGD(model.to(device).parameters(), 0.1)
    for step in range(6):
        loss = stock_loss(model, rows[4 * step : 4 * step + 4])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        update.step()
        update.zero_grad()
        expected.append(loss.item())
    # bitsandbytes' own layers, which hold attention, round their inputs on a CPU.
    assert tiny.metrics(run) == pytest.approx(expected, rel=2e-3 if form == "nf4" else 1e-4)
    tuned, prompt = SavedModel.open(str(run)).load(), torch.tensor([[5, 6, 7]], device=device)
    assert [role_of(experts).name for experts in four_bit_experts_in(tuned)] == ["experts"] * 2
    assert torch.equal(*(x.generate(input_ids=prompt, max_new_tokens=4) for x in (tuned, model.eval())))


@pytest.mark.parametrize("family", WIDTHS)
@pytest.mark.parametrize("adapted", [True, False], ids=["adapted experts", "frozen experts"])
def test_a_merged_export_holds_the_weights_that_were_trained(tmp_path, family, adapted):
    source = publish(tmp_path / "model", family, **WIDTHS[family])
    run = train(tmp_path, model=NF4, lora={"experts": adapted})
    tuned, merged = areno.load(run, dtype=torch.float32, device="cpu"), load(export(run, "--dtype", "float32"))
    assert error(logits(merged), logits(tuned)) < 1e-2 < error(logits(load(source)), logits(tuned)) / 10
    name = "model.layers.0.mlp.experts.down_proj"
    assert torch.equal(merged.get_parameter(name), in_nf4(load(source)).get_parameter(name)) != adapted
    if adapted:
        with pytest.raises(areno.InputError, match="`areno export` merges it"):
            tuned.merge_and_unload()
        PeftModel.from_pretrained(load(source), export(run, "--format", "adapter", to="adapter"))


@pytest.mark.parametrize(
    "family", [name for name, plugin in plugins().items() if plugin.expert_targets and name in CONFIG_MAPPING]
)
def test_every_family_gives_the_logits_of_its_rounded_weights(tmp_path, family):
    widths = {key: 32 for key in plugins()[family].tiny if key.endswith("intermediate_size")}
    source = publish(tmp_path / "model", family, **widths)
    recipe = load_recipe(tiny.recipe(tmp_path, model=NF4))
    model, stock = base_model(recipe, tiny.tokenizer(), torch.float32, torch.device("cpu")), in_nf4(load(source))
    assert four_bit_experts_in(model)
    for path, experts in model.named_modules():
        if isinstance(experts, FourBitExperts):
            x, chosen = torch.randn(9, stock.config.get_text_config().hidden_size), torch.rand(9, 4).topk(2).indices
            shares = torch.rand(9, 2)
            torch.testing.assert_close(experts(x, chosen, shares), stock.get_submodule(path)(x, chosen, shares))


class LiveStacks(TorchFunctionMode):
    """The most floating-point tensors of the experts' shapes that existed at one time, by their storages."""

    def __init__(self, shapes):
        super().__init__()
        self.shapes, self.storages, self.most = shapes, [], 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.shape in self.shapes and result.is_floating_point():
            if not result.is_meta:
                self.storages.append(torch.multiprocessing.reductions.StorageWeakRef(result.untyped_storage()))
            self.most = max(self.most, len({storage for storage in self.storages if not storage.expired()}))
        return result


@pytest.mark.parametrize("init", ["pretrained", "random"])
def test_the_experts_are_never_whole_in_16_bits_and_are_those_of_the_plain_model(tmp_path, init):
    publish(tmp_path / "model", "qwen3_moe", num_hidden_layers=6, mlp_only_layers=[], moe_intermediate_size=96)

    def built(**settings):
        recipe = load_recipe(tiny.recipe(tmp_path, model={"init": init} | settings))
        with LiveStacks({(6, 192, 64), (6, 64, 96)}) as stacks:
            return base_model(recipe, tiny.tokenizer(), torch.float32, torch.device("cpu")), stacks.most

    (packed, most), (plain, _) = built(**NF4), built()
    assert 0 < most <= 3
    assert torch.equal(packed.lm_head.weight, plain.lm_head.weight)
    for ours, theirs in zip(packed.model.layers, plain.model.layers, strict=True):
        assert torch.equal(ours.mlp.experts.down_proj, to_nf4(theirs.mlp.experts.down_proj.bfloat16()).codes)


@pytest.mark.parametrize("form", ["nf4", "mxfp4"])
def test_the_estimate_counts_the_bytes_that_are_held(tmp_path, form):
    if form == "nf4":
        publish(tmp_path / "model", "qwen3_moe", moe_intermediate_size=512)
    else:
        quantized(tmp_path, form)
    recipe = load_recipe(tiny.recipe(tmp_path, model=NF4 if form == "nf4" else {}))
    model = trainable_model(recipe, tiny.tokenizer(), torch.float32, torch.device("cpu"))
    held = sum(x.nbytes for x in (*model.parameters(), *model.buffers()) if not x.requires_grad)
    assert estimate_run(recipe, prepare(recipe, load_tokenizer(recipe)).train).weights == pytest.approx(held, rel=0.01)


def test_a_run_of_the_first_release_keeps_its_experts_in_16_bits(tmp_path):
    publish(tmp_path / "model", "qwen3_moe", **WIDTHS["qwen3_moe"])
    settings = {"model": NF4 | {"quantize_experts": False}, "train": {"steps": 2, "save_every": 1, "keep": 2}}
    whole = areno.train(tiny.recipe(tmp_path, output=str(tmp_path / "whole"), **settings))
    run, stored = shutil.copytree(whole, tmp_path / "run"), record(whole)
    del stored["recipe"]["model"]["quantize_experts"]
    (run / "run.json").write_text(json.dumps(stored))
    assert not four_bit_experts_in(areno.load(run))

    for finished in (run / "final", *run.glob("checkpoints/step-2")):
        shutil.rmtree(finished)
    assert_identical(areno.train(tiny.recipe(tmp_path, **settings | {"model": NF4}), resume=True), whole)


def test_experts_too_narrow_for_a_block_are_left_with_a_warning(tmp_path, caplog):
    publish(tmp_path / "model", "qwen3_moe")
    model = base_model(
        load_recipe(tiny.recipe(tmp_path, model=NF4)), tiny.tokenizer(), torch.float32, torch.device("cpu")
    )
    assert not four_bit_experts_in(model) and "not multiples of 32" in caplog.text


@pytest.mark.parametrize(
    ("dropped", "message"), [("experts.", "lacks 6 of the experts'"), ("experts.3.", "has the shape")]
)
def test_a_checkpoint_that_lacks_experts_is_refused(tmp_path, dropped, message):
    source = publish(tmp_path / "model", "qwen3_moe", mlp_only_layers=[], **WIDTHS["qwen3_moe"])
    store(source, {name: x for name, x in tensors(source).items() if dropped not in name})
    with pytest.raises(areno.InputError, match=message):
        train(tmp_path, model=NF4)


@pytest.mark.gpu
def test_the_kernels_train_in_graphs_as_stock_transformers_does_on_the_dequantized_weights(tmp_path):
    quantized(tmp_path, "mxfp4")

    def trained(name, **engine):
        model, settings = {"name": str(tmp_path / name), "dtype": "bfloat16"}, {"lr": 1e-3, "checkpointing": True}
        sections = {"model": model, "lora": {"experts": True}, "train": settings, "engine": engine}
        return areno.train(tiny.recipe(tmp_path, output=str(tmp_path / f"{name}-run"), **sections))

    run, stock = trained("model"), trained("twin", patch=False)
    assert record(run)["plan"]["cuda_graphs"]
    assert tiny.metrics(run) == pytest.approx(tiny.metrics(stock), rel=1e-2)
