import copy

import pytest
import torch
from peft.tuners.lora import ParamWrapper

import areno
from areno.engine import add_lora, packing_leak
from areno.engine.conformance import assert_same, loss_and_gradients, tiny_model
from tests.ops.accuracy import relative_error

FAMILIES = ["mixtral", "qwen3_moe", "gpt_oss", "qwen3_next", "qwen3_5_moe_text"]


def call(device, length=33):
    ids = torch.randint(3, 512, (2, length), device=device)
    return {"input_ids": ids, "labels": ids}


def first_experts(model):
    return next(module for path, module in model.named_modules() if path.endswith(".experts"))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("experts", [False, True])
def test_experts_are_adapted_only_when_asked(family, experts):
    assert isinstance(first_experts(add_lora(tiny_model(family), experts=experts)), ParamWrapper) == experts


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("lora", [False, True])
def test_bfloat16_is_as_close_to_float64_as_stock_is(device, family, lora):
    """Expert 0 gets no token and expert 1 a single one."""
    model = tiny_model(family, lora=lora).bfloat16()
    width, count = model.config.hidden_size, 37
    x, upstream = torch.randn(2, count, width, device=device).bfloat16()
    chosen = torch.tensor([[2, 3], [3, 2]] * (count // 2) + [[1, 3]], device=device)
    weights = torch.rand(count, 2, device=device).bfloat16()

    def results(model):
        experts = first_experts(model)
        inputs = [x.to(model.dtype).requires_grad_(), weights.to(model.dtype).requires_grad_()]
        out = experts(inputs[0], chosen, inputs[1])
        wanted = inputs + [weight for weight in experts.parameters() if weight.requires_grad]
        return [out, *torch.autograd.grad(out, wanted, upstream.to(out))]

    exact = copy.deepcopy(model).double()
    exact.set_experts_implementation("eager")
    truth, stock = results(exact), results(model)
    assert not areno.patch(model).skipped
    for ours, theirs, true in zip(results(model), stock, truth, strict=True):
        assert relative_error(ours, true) <= 2 * relative_error(theirs, true)


def test_lora_added_after_the_patch_trains_as_in_stock(device):
    def adapted(patch):
        model = tiny_model("mixtral")
        if patch:
            areno.patch(model)
        torch.manual_seed(0)
        return add_lora(model, rank=4, experts=True, init_lora_weights=False)

    inputs = call(device)
    assert_same(loss_and_gradients(adapted(True), inputs), loss_and_gradients(adapted(False), inputs))


def test_adapters_can_be_disabled_and_merged(device):
    model, inputs = tiny_model("qwen3_moe", lora=True).eval(), call(device)
    adapted, base = model(**inputs).logits, tiny_model("qwen3_moe").eval()(**inputs).logits
    areno.patch(model)
    with model.disable_adapter():
        torch.testing.assert_close(model(**inputs).logits, base, atol=1e-4, rtol=1e-4)
    model.merge_adapter()
    torch.testing.assert_close(model(**inputs).logits, adapted, atol=1e-4, rtol=1e-4)


def test_a_hook_inside_the_adapters_still_runs(device):
    model, seen = tiny_model("mixtral", lora=True), []
    areno.patch(model)
    first_experts(model).get_base_layer().register_forward_hook(lambda *_: seen.append(True))
    model(**call(device))
    assert seen


@pytest.mark.parametrize("family", [*FAMILIES, "qwen3_5_text"])
def test_packing_is_off_exactly_with_linear_attention(family):
    model = tiny_model(family)
    areno.patch(model)
    assert bool(packing_leak(model)) == ("linear_attention" in (getattr(model.config, "layer_types", None) or ()))
