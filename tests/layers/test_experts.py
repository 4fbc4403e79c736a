import copy
import json
from dataclasses import replace

import peft
import pytest
import torch
import torch.nn.functional as F
from peft import PeftModel
from peft.tuners.lora import ParamWrapper
from transformers import AutoModelForCausalLM

import areno
from areno.engine import packing_leak
from areno.errors import InputError
from areno.layers.experts import active_weights
from areno.layers.four_bit_experts import store_in_four_bits
from areno.models import adapters
from areno.models.adapters import add_lora
from areno.models.conformance import assert_same, loss_and_gradients, tiny_model
from areno.ops.experts.four_bit import to_nf4
from areno.recipe import load_recipe
from tests import tiny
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


def test_a_target_that_peft_takes_for_another_layer_is_refused(monkeypatch):
    def misreading(model, config, original=adapters.get_peft_model):
        config.target_modules.remove("mlp.down_proj")
        config.target_parameters = ["down_proj"]
        return original(model, config)

    monkeypatch.setattr(adapters, "get_peft_model", misreading)
    with pytest.raises(InputError, match=r"put no adapter on mlp\.down_proj\. Upgrade"):
        add_lora(tiny_model("qwen3_moe"))


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("lora", [False, True])
def test_bfloat16_is_as_close_to_float64_as_stock_is(device, family, lora):
    """Expert 0 gets no token and expert 1 a single one."""
    model = tiny_model(family, lora=lora).bfloat16()
    for module in model.modules():
        if hasattr(module, "limit"):  # rounding across a clamp spoils either side's gradient, by luck; float32 tests it
            module.limit = 1e4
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


@pytest.mark.parametrize("four_bit", [False, True])
def test_a_token_meets_only_the_weights_of_its_own_experts(four_bit):
    """The planner goes by this count when it chooses CUDA graphs."""
    model, chosen_alone = (tiny_model("mixtral", num_local_experts=count, num_experts_per_tok=2) for count in (8, 2))
    for experts in (layer.mlp.experts for layer in model.model.layers if four_bit):
        store_in_four_bits(experts, [to_nf4(experts.gate_up_proj.data), to_nf4(experts.down_proj.data)])
    routers = 6 * model.config.hidden_size * model.config.num_hidden_layers
    assert active_weights(model) == chosen_alone.num_parameters() + routers


def test_two_active_adapters_add_up(device):
    model = tiny_model("mixtral", lora=True)
    model.add_adapter("second", replace(model.active_peft_config, r=2, lora_alpha=7, init_lora_weights=False))
    model.base_model.set_adapter(["default", "second"])
    inputs = call(device)
    expected = loss_and_gradients(model, inputs)
    assert not areno.patch(model).skipped
    assert_same(loss_and_gradients(model, inputs), expected)


def test_a_hook_inside_the_adapters_still_runs(device):
    model, seen = tiny_model("mixtral", lora=True), []
    areno.patch(model)
    first_experts(model).get_base_layer().register_forward_hook(lambda *_: seen.append(True))
    model(**call(device))
    assert seen


@pytest.mark.parametrize("family", [*FAMILIES, "qwen3_5_text"])
def test_nothing_leaks_between_packed_documents(family):
    model = tiny_model(family)
    areno.patch(model)
    assert not packing_leak(model)


@pytest.mark.parametrize("option", [{"dropout": 0.1}, {"dora": True}])
def test_a_recipe_refuses_what_peft_cannot_do_on_experts(option):
    with pytest.raises(InputError, match="neither `dropout` nor `dora`"):
        load_recipe({"model": "any/model", "data": "rows.jsonl", "lora": {"experts": True} | option})


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "qwen3_next"])
def test_plain_peft_gives_a_runs_eval_loss(tmp_path, family):
    tiny_model(family).save_pretrained(tmp_path / "model")
    tokenizer = tiny.tokenizer()
    tokenizer.save_pretrained(tmp_path / "model")
    run = areno.train(tiny.recipe(tmp_path, lora={"experts": True}, train={"steps": 2}))
    patch = json.loads((run / "run.json").read_text())["patch"]
    assert "loss head" in patch["patched"].values() and not patch["skipped"]

    if peft.__version__.startswith("0.21.") and family in ("qwen3_moe", "qwen3_next"):
        tuned = areno.load(run, dtype=torch.float32, device="cpu")
        assert "PEFT 0.21 misreads" in adapters.why_peft_refuses(tuned, tuned.active_peft_config.target_modules)
    else:
        tuned = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tmp_path / "model"), run / "final")
    losses = []
    for row in tiny.conversations(6, seed=1):
        start = len(tokenizer.apply_chat_template(row["messages"][:1], add_generation_prompt=True, return_dict=False))
        ids = torch.tensor(tokenizer.apply_chat_template(row["messages"], return_dict=False)[:-1])
        losses.append(F.cross_entropy(tuned(ids[None]).logits[0, start - 1 : -1], ids[start:], reduction="none"))
    before, after = tiny.metrics(run, "eval_loss")
    assert after < before and after == pytest.approx(torch.cat(losses).mean().item(), abs=1e-4)


def test_near_ties_in_the_router_do_not_fail_the_probe():
    """In bfloat16 two right implementations round apart, and would send some tokens to different experts."""
    sizes = {"num_hidden_layers": 12, "num_local_experts": 32, "num_experts_per_tok": 2}
    assert not areno.patch(tiny_model("gpt_oss", **sizes).bfloat16()).skipped


def test_float32_experts_train_under_torch_compile(device):
    model = tiny_model("qwen3_moe")
    batch = call(device)
    expected = loss_and_gradients(model, batch)
    assert not areno.patch(model).skipped
    first_experts(model).compile(backend="aot_eager")
    assert_same(loss_and_gradients(model, batch), expected)
