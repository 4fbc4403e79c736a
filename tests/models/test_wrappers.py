"""Checkpoints that are published with towers: text trains the language model inside, and nothing else."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForImageTextToText

import areno
from areno.engine import Needs, score
from areno.engine.registry import plugin_for, plugins
from areno.engine.wrappers import language_model, towers
from areno.models.conformance import assert_same, families, loss_and_gradients, tiny_model
from areno.models.load import trainable_model
from areno.models.tiny_wrappers import WRAPPERS
from areno.ops.attention.documents import Documents
from areno.recipe import load_recipe
from tests import tiny

WRAPPED = [family for family in families() if family in WRAPPERS]


class HostReads(TorchDispatchMode):
    """Lists the operations whose result the host must wait for, except those inside the decoder layers."""

    def __init__(self, layers):
        super().__init__()
        self.found, self.in_layer = [], False
        for layer in layers:
            layer.register_forward_pre_hook(lambda *_: setattr(self, "in_layer", True))
            layer.register_forward_hook(lambda *_: setattr(self, "in_layer", False))

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        by_mask = func is torch.ops.aten.index.Tensor and any(x is not None and x.dtype == torch.bool for x in args[1])
        reads = func.overloadpacket.__name__ in ("_local_scalar_dense", "nonzero", "equal", "masked_select")
        if (reads or by_mask) and not self.in_layer:
            self.found.append(func)
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("family", WRAPPED)
def test_on_packed_text_a_wrapper_reads_nothing_on_the_host(family, device):
    model = tiny_model(family)
    if plugin_for(model.config).needs_masks:
        pytest.skip("its language model has attention that is not fused")
    areno.patch(model)
    positions = torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4]], device=device)
    inputs, documents = {"input_ids": positions + 20, "position_ids": positions}, Documents.from_positions(positions)
    with HostReads(language_model(model).layers) as reads:
        model.model(**inputs, documents=documents, use_cache=False)
    assert not reads.found
    assert score(model, inputs, documents, positions[0, :2], positions[0, :2], Needs()).logprobs.isfinite().all()


@pytest.mark.parametrize("lora", [{"targets": "all-linear"}, False], ids=["lora", "all weights"])
def test_the_towers_stay_frozen_unadapted_and_on_the_cpu(tmp_path, device, lora):
    tiny_model("gemma3").save_pretrained(tmp_path / "model")
    model = trainable_model(load_recipe(tiny.recipe(tmp_path, lora=lora)), tiny.tokenizer(), torch.float32, device)
    assert all("language_model" in name or "lm_head" in name for name, _ in model.named_parameters())
    assert model.device.type == device.type
    body = model.get_base_model().model if lora else model.model
    for tower in (body.vision_tower, body.multi_modal_projector):
        assert all(w.is_cpu and not w.requires_grad and "lora" not in name for name, w in tower.named_parameters())


def test_with_an_image_a_patched_wrapper_keeps_its_own_masks(device):
    """In Gemma 3, the tokens of an image attend to each other in both directions."""
    model = tiny_model("gemma3")
    model.config.image_token_index = 10
    ids = torch.tensor([[20, 21, 10, 10, 10, 10, 22, 23]], device=device)
    call = {"input_ids": ids, "labels": ids, "token_type_ids": (ids == 10).long()}
    call["pixel_values"] = torch.randn(1, 3, 8, 8, device=device)
    expected = loss_and_gradients(model, call)
    fused = areno.patch(model)
    assert not fused.skipped and not any(path.startswith(tuple(towers(model))) for path in fused.patched)
    assert_same(loss_and_gradients(model, call), expected)


def test_a_wrapper_that_areno_has_never_heard_of_takes_its_language_models_plugin(device):
    vision = WRAPPERS["idefics3"][1]["vision_config"] | {"model_type": "clip_vision_model"}
    config = AutoConfig.for_model("llava", text_config=dict(plugins()["llama"].tiny), vision_config=vision)
    fused = areno.patch(AutoModelForImageTextToText.from_config(config).to(device))
    assert not fused.skipped and {"loss head", "rotary attention"} < set(fused.patched.values())

    capped = AutoConfig.for_model("llava", text_config={"model_type": "gemma2"})
    assert plugin_for(capped) is None  # only its own code says whether it caps the logits as Gemma 2 does
