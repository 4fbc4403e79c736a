from types import SimpleNamespace

import pytest
import torch
from transformers import AutoConfig

import areno
from areno.engine.registry import plugins
from areno.models import host_tables
from areno.models.folder.weights import skeleton
from tests import tiny

GEMMA = dict(plugins()["gemma4_text"].tiny) | {"enable_moe_block": False, "hidden_size_per_layer_input": 64}
GPT_OSS = dict(plugins()["gpt_oss"].tiny) | {"intermediate_size": 64}


@pytest.mark.parametrize(("gigabytes", "tied", "on_host"), [(17, False, True), (25, False, False), (17, True, False)])
def test_gpt_oss_leaves_its_embeddings_on_the_host_of_a_small_card(gigabytes, tied, on_host, monkeypatch):
    model = skeleton(AutoConfig.for_model("gpt_oss", num_hidden_layers=2, tie_word_embeddings=tied))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=gigabytes * 1e9))
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda _: 1.0)
    tables = host_tables.large_tables(model, torch.bfloat16, torch.device("cuda:0"))
    assert list(tables) == ["model.embed_tokens"] * on_host


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["gemma4_text", "gpt_oss"])
@pytest.mark.parametrize(
    "changes",
    [{"engine": {"cuda_graphs": True}}, {"model": {"quantize": "nf4", "dtype": "bfloat16"}}, {"lora": False}],
    ids=["graphs", "4 bits", "all weights"],
)
def test_a_table_on_the_host_changes_nothing_but_the_cards_memory(family, changes, tmp_path, monkeypatch):
    if "model" in changes:
        pytest.importorskip("bitsandbytes")
    tiny.model_folder(tmp_path / "model", family, **GEMMA if family == "gemma4_text" else GPT_OSS)
    (path,) = plugins()[family].host_tables

    def losses_and_memory(name):
        run = areno.train(tiny.recipe(tmp_path, output=str(tmp_path / name), **changes))
        model = areno.load(run)
        table = next(weight for name, weight in model.named_parameters() if name.endswith(f"{path}.weight"))
        assert table.is_cuda
        assert model.generate(torch.tensor([[5, 6]], device="cuda"), max_new_tokens=1).shape == (1, 3)
        segments = [(s["address"], s["address"] + s["total_size"]) for s in torch.cuda.memory_snapshot()]
        return tiny.metrics(run), any(start <= table.data_ptr() < end for start, end in segments)

    expected, is_on_card = losses_and_memory("card")
    assert is_on_card
    monkeypatch.setattr(host_tables, "LARGEST_SHARE", 0)
    monkeypatch.setattr(host_tables, "INPUT_SHARE", 0)
    assert losses_and_memory("host") == (expected, False)
