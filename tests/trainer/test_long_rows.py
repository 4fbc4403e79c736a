"""A long row's own paths change its speed and memory, and nothing else."""

from unittest.mock import Mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import areno
from areno.engine import Needs, set_checkpointing
from areno.layers.mixers import delta_net
from areno.models.conformance import assert_same, tiny_model
from areno.ops import attention, stash
from areno.trainer.memory import filler
from areno.trainer.scorer import Scorer
from tests import tiny
from tests.ops.accuracy import relative_error
from tests.trainer.sharing.test_families import alone, results


class AttentionLengths(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if "scaled_dot_product" in operator.name() and "backward" not in operator.name():
            self.found.append(args[0].shape[2])
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize(("mode", "keeps", "runs"), [(False, False, 1), (True, False, 2), ("offload", True, 1)])
def test_a_long_row_follows_stock_transformers_and_its_attention_can_be_kept(mode, keeps, runs, device, monkeypatch):
    monkeypatch.setattr(stash, "LONG_ROW", 300)
    model, rows = tiny_model("llama", lora=True), [filler(300)]
    expected = results(model, alone(model, rows))
    areno.patch(model)
    set_checkpointing(model, mode, keeps_attention=keeps)
    scorer = Scorer(model, torch.float16, Needs(), repeatable=False)
    with AttentionLengths() as lengths:
        actual = results(model, scorer(scorer.collate(rows, length=320).to(device)).logprobs)
    assert max(relative_error(actual[name], expected[name]) for name in expected) < 0.02
    assert lengths.found == [512] * runs * model.config.num_hidden_layers


@pytest.mark.parametrize(("repeatable", "rows", "is_taken"), [(True, 1, False), (False, 1, True), (False, 2, False)])
def test_only_a_row_that_is_alone_takes_it_and_only_if_asked(repeatable, rows, is_taken, tmp_path, monkeypatch):
    monkeypatch.setattr(stash, "LONG_ROW", 4)
    monkeypatch.setattr(attention, "attend_in_pytorch", in_pytorch := Mock(wraps=attention.attend_in_pytorch))
    settings = {"engine": {"repeatable": repeatable, "cuda_graphs": False}, "model": {"dtype": "bfloat16"}}
    recipe, counts = tiny.recipe(tmp_path, train={"batch_size": rows, "steps": 3, "samples": 0}, **settings), []
    areno.train(recipe, callbacks=[lambda record: "lr" in record and counts.append(in_pytorch.call_count)])
    assert (counts[1] > counts[0]) == is_taken


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_next"])
def test_a_delta_net_in_tiles_follows_stock_transformers(family, device, monkeypatch):
    """Documents end inside a tile, at its end, and within the convolution's reach on either side of that."""
    monkeypatch.setattr(delta_net, "LONGEST_WHOLE", 32)
    monkeypatch.setattr(delta_net, "TILE_TOKENS", 16)
    model, rows = tiny_model(family, lora=True), [filler(length) for length in (7, 25, 15, 2, 40)]
    expected = results(model, alone(model, rows))
    areno.patch(model)
    set_checkpointing(model, "offload")
    monkeypatch.setattr(delta_net, "_mix", None)
    scorer = Scorer(model, torch.float32, Needs())
    assert_same(results(model, scorer(scorer.collate(rows).to(device)).logprobs), expected)
