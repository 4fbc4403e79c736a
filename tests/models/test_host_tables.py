import pytest
import torch

import areno
from areno.engine.registry import plugins
from areno.models import host_tables
from tests import tiny

pytestmark = pytest.mark.gpu

GEMMA = dict(plugins()["gemma4_text"].tiny) | {"enable_moe_block": False, "hidden_size_per_layer_input": 64}


def table_of(model):
    return next(weight for name, weight in model.named_parameters() if "embed_tokens_per_layer" in name)


@pytest.mark.parametrize(
    "changes",
    [{"engine": {"cuda_graphs": True}}, {"model": {"quantize": "nf4", "dtype": "bfloat16"}}, {"lora": False}],
    ids=["graphs", "4 bits", "all weights"],
)
def test_a_table_on_the_host_changes_nothing_but_the_cards_memory(changes, tmp_path, monkeypatch):
    if "model" in changes:
        pytest.importorskip("bitsandbytes")
    tiny.model_folder(tmp_path / "model", "gemma4_text", **GEMMA)

    def losses_and_memory(name):
        run = areno.train(tiny.recipe(tmp_path, output=str(tmp_path / name), **changes))
        table = table_of(model := areno.load(run))
        assert table.is_cuda
        assert model.generate(torch.tensor([[5, 6]], device="cuda"), max_new_tokens=1).shape == (1, 3)
        segments = [(s["address"], s["address"] + s["total_size"]) for s in torch.cuda.memory_snapshot()]
        return tiny.metrics(run), any(start <= table.data_ptr() < end for start, end in segments)

    expected, is_on_card = losses_and_memory("card")
    assert is_on_card
    monkeypatch.setattr(host_tables, "LARGEST_SHARE", 0)
    assert losses_and_memory("host") == (expected, False)
