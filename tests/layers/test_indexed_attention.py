"""Qwen 4's sparse attention on packed rows that are longer than the indexer's budget."""

import pytest
import torch

import areno
from areno.layers.attention import indexed as indexed_attention
from areno.models.conformance import assert_same, loss_and_gradients, tiny_model
from areno.ops.attention.documents import Documents
from tests.models.test_wrappers import HostReads

pytestmark = pytest.mark.newest_transformers

LENGTHS = (3, 26, 11, 1, 12, 21)
SMALL_BUDGET = {"indexer_budget": 8}


@pytest.fixture
def row(device, monkeypatch):
    """Its queries go in several pieces, whose first keys lie inside documents and inside blocks."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setattr(indexed_attention, "QUERIES", 16)
    positions = torch.cat([torch.arange(length, device=device) for length in LENGTHS])[None]
    documents = Documents.from_positions(positions)._replace(longest=max(LENGTHS))
    return {"input_ids": torch.randint_like(positions, 3, 512), "position_ids": positions, "documents": documents}


def test_a_packed_row_trains_as_its_documents_do_in_stock(row):
    model, ids = tiny_model("qwen4_exp_text", **SMALL_BUDGET), row["input_ids"]
    alone = [{"input_ids": own, "labels": own, "num_items_in_batch": 1} for own in ids.split(LENGTHS, 1)]
    expected = loss_and_gradients(model, *alone)
    assert not areno.patch(model).skipped
    labels = ids.masked_fill(row["position_ids"] == 0, -100)
    assert_same(loss_and_gradients(model, row | {"labels": labels, "num_items_in_batch": 1}), expected)


def test_equal_scores_are_settled_alike_wherever_the_document_lies(row):
    model = tiny_model("qwen4_exp_text", indexer_n_heads=1)  # half of all scores are then 0
    assert not areno.patch(model).skipped
    model.model.layers[1].self_attn.indexer.token_budget = 8  # only now, since stock settles ties in another way
    alone = torch.cat([model(input_ids=ids).logits for ids in row["input_ids"].split(LENGTHS, 1)], 1)
    assert_same({"logits": model(**row).logits.detach()}, {"logits": alone.detach()})


def test_neither_the_indexer_nor_the_memory_waits_for_the_host(row):
    model = tiny_model("qwen4_exp_text", **SMALL_BUDGET)
    areno.patch(model)
    first, second = model.model.layers
    with HostReads([first.linear_attn, first.mlp, second.mlp]) as reads:  # on a CPU, those three may
        model.model(**row)
    assert not reads.found
