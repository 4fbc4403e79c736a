import json

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

import areno
from areno.data import Row, TokenSequence
from areno.data.batch import collate
from areno.engine import Needs, score
from areno.models.conformance import assert_same, loss_and_gradients, tiny_model
from tests import tiny

BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 0.7}


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "gpt_oss", "qwen3_next", "qwen3_5_moe_text"])
def test_with_labels_the_loss_is_stocks(device, family):
    model = tiny_model(family, **BALANCED)
    ids = torch.randint(3, 512, (2, 20), device=device)
    mask = torch.arange(20, device=device) < torch.tensor([[20], [11]], device=device)
    inputs = {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}
    expected, auxiliary_loss = loss_and_gradients(model, inputs), model(**inputs).aux_loss
    areno.patch(model)
    assert_same(loss_and_gradients(model, inputs), expected)
    torch.testing.assert_close(model(**inputs).aux_loss, auxiliary_loss)


@pytest.mark.parametrize("packing", [True, False])
@pytest.mark.parametrize("patched", [True, False])
def test_scoring_balances_each_document_as_stock_does_it_alone(device, packing, patched):
    model, rng = tiny_model("qwen3_moe", **BALANCED), np.random.default_rng(0)
    documents = [TokenSequence(rng.integers(3, 512, n), np.arange(n) >= prompt) for n, prompt in [(9, 7), (30, 4)]]
    routers = [weight for name, weight in model.named_parameters() if name.endswith("mlp.gate.weight")]
    alone = [model(torch.tensor(document.ids, device=device)[None]).aux_loss for document in documents]
    expected = 0.7 * (2 * alone[0] + 26 * alone[1]) / 28
    expected_gradients = torch.autograd.grad(expected, routers)

    if patched:
        areno.patch(model)
    batch = collate([Row((d,)) for d in documents], packing=packing, length=48, target_count=32).to(device)
    actual = score(model, batch.model_inputs, batch.documents, batch.predictors, batch.targets, Needs()).auxiliary_loss
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(torch.autograd.grad(actual, routers), expected_gradients)


def test_a_run_keeps_the_routers_loss_however_it_is_split_and_its_result_generates(tmp_path):
    tiny.model_folder(tmp_path / "model", "mixtral")

    def train(name, config, **settings):
        sections = {"model": {"config": config}, "train": {"steps": 2, "optimizer": "sgd", "lr": 0.1} | settings}
        return areno.train(tiny.recipe(tmp_path, lora=False, output=str(tmp_path / name), **sections))

    whole, without = train("whole", BALANCED), train("without", {})
    split = train("split", BALANCED, micro_batch_tokens=40, checkpointing=True)
    for metric in ("loss", "auxiliary_loss", "grad_norm"):
        assert tiny.metrics(split, metric) == pytest.approx(tiny.metrics(whole, metric), rel=1e-4)
    assert tiny.metrics(without, "grad_norm") != pytest.approx(tiny.metrics(whole, "grad_norm"), rel=1e-3)
    assert not tiny.metrics(without, "auxiliary_loss")

    prompt = torch.tensor([[0, 5, 6]])
    saved = AutoModelForCausalLM.from_pretrained(whole / "final")
    assert saved.generate(prompt, attention_mask=prompt.sign(), min_new_tokens=3, max_new_tokens=3).shape == (1, 6)


@pytest.mark.gpu
def test_cuda_graphs_replay_the_routing(tmp_path):
    if torch.cuda.get_device_capability()[0] not in (9, 10):
        pytest.skip("the grouped product waits for the host on this GPU")
    tiny.model_folder(tmp_path / "model", "mixtral")

    def train(graphs):
        sections = {"model": {"config": BALANCED, "dtype": "bfloat16"}, "engine": {"cuda_graphs": graphs}}
        return areno.train(
            tiny.recipe(tmp_path, lora={"experts": True}, output=str(tmp_path / f"{graphs}"), **sections)
        )

    replayed, plain = train(True), train(False)
    assert json.loads((replayed / "run.json").read_text())["plan"]["cuda_graphs"]
    for metric in ("loss", "auxiliary_loss", "grad_norm"):
        assert tiny.metrics(replayed, metric) == pytest.approx(tiny.metrics(plain, metric), rel=0.03)
