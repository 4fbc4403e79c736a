import pytest
import torch

import areno
from areno.models.conformance import assert_same, loss_and_gradients, tiny_model


def packed(device):
    ids = torch.randint(3, 512, (1, 12), device=device)
    positions = torch.arange(6, device=device).repeat(1, 2)
    return {"input_ids": ids, "labels": ids, "position_ids": positions, "use_cache": False}


def test_a_module_keeps_its_config_while_it_runs(device):
    model, seen = tiny_model("gpt_neox"), []
    areno.patch(model)
    attention = model.gpt_neox.layers[0].attention
    attention.dense.register_forward_hook(lambda *_: seen.append((attention.config, model.config._attn_implementation)))
    model(**packed(device))
    assert [(config is model.config, name) for config, name in seen] == [(True, "sdpa")]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_it_can_be_traced(device):
    model, inputs = tiny_model("gpt_neox", num_hidden_layers=1), packed(device)
    expected = loss_and_gradients(model, inputs)
    areno.patch(model)
    torch.compiler.reset()
    model.compile(backend="eager")
    assert_same(loss_and_gradients(model, inputs), expected)
