"""Every registered plugin against stock transformers."""

import pytest
import torch

from areno.engine import patch
from areno.models import conformance
from tests.ops.accuracy import relative_error

# A language model that has no class of its own is built in its wrapper, which is on the list already.
FAMILIES = [family for family in conformance.families() if conformance.tiny_config(family).model_type == family]


@pytest.fixture(autouse=True)
def _true_float32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.mark.parametrize("check", conformance.CHECKS, ids=lambda check: check.__name__)
@pytest.mark.parametrize("model_type", FAMILIES)
def test_plugin(model_type, check):
    check(model_type)


@pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU, the test above already runs the kernels")
@pytest.mark.parametrize(
    ("model_type", "check"),
    [
        ("qwen3", conformance.lora_trains_as_in_stock),
        ("phi3", conformance.lora_trains_as_in_stock),
        ("gemma2", conformance.packed_equals_unpacked),
    ],
)
@pytest.mark.newest_triton
def test_plugin_on_the_kernels(model_type, check, monkeypatch):
    monkeypatch.setenv("ARENO_BACKEND", "triton")
    check(model_type)


@pytest.mark.gpu
@pytest.mark.parametrize("model_type", ["llama", "qwen3", "gemma2", "phi3", "gpt_neox"])
def test_bfloat16_is_as_close_to_float32_as_stock_is(model_type):
    truth, stock, fused = (conformance.tiny_model(model_type, lora=True) for _ in range(3))
    ids = torch.randint(512, (2, 200), device="cuda")
    for weight in [*stock.parameters(), *fused.parameters()]:
        weight.data = weight.data if weight.requires_grad else weight.data.bfloat16()
    assert not patch(fused).skipped

    def gradient(model, **inputs):
        with torch.autocast("cuda", torch.bfloat16, enabled=model is not truth):
            results = conformance.loss_and_gradients(model, {"input_ids": ids, "labels": ids, **inputs})
        return torch.cat([x.flatten() for name, x in results.items() if name != "loss"])

    expected, allowed = gradient(truth), 2 * relative_error(gradient(stock), gradient(truth))
    assert relative_error(gradient(fused), expected) < allowed
    assert relative_error(gradient(fused, position_ids=torch.arange(200, device="cuda")[None]), expected) < allowed
