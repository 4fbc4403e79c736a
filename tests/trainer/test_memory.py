"""The plan: the layers that are recomputed, and the shapes that CUDA graphs are captured at."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import areno
from areno.trainer.graphs import Shape
from areno.trainer.memory import GRAIN, MOST_GRAPHS, graph_shapes
from tests import tiny
from tests.trainer.runs import assert_identical, record

passes = st.integers(2, 5000).flatmap(
    lambda tokens: st.builds(Shape, st.just(tokens), st.integers(1, tokens - 1), st.integers(1, -(-tokens // 43)))
)


@given(st.lists(passes, min_size=1), st.integers(1, 5000), st.integers(1, 10**5), passes)
def test_a_few_shapes_hold_every_pass_within_the_budget(sampled, budget, count, unseen):
    shapes = graph_shapes(sampled, budget, count)
    assert len(shapes) <= MOST_GRAPHS
    assert max(shapes).tokens < budget + GRAIN
    assert unseen.tokens > budget or max(shapes).holds(unseen)


def test_padding_to_them_wastes_little():
    sampled = [Shape(tokens, tokens // 2) for tokens in np.random.RandomState(0).normal(1800, 200, 500).astype(int)]
    shapes = graph_shapes(sampled, max(sampled).tokens, 1000)
    padded = [min(shape for shape in shapes if shape.holds(one)) for one in sampled]
    assert sum(shape.tokens for shape in padded) < 1.06 * sum(one.tokens for one in sampled)


@pytest.mark.skipif(torch.cuda.is_available(), reason="limits the host's memory")
def test_only_as_many_layers_are_recomputed_as_must_be(tmp_path, monkeypatch):
    tiny.model_folder(tmp_path / "model", num_hidden_layers=6)
    roomy = areno.train(tiny.recipe(tmp_path, output=str(tmp_path / "roomy")))
    monkeypatch.setattr(
        "areno.trainer.memory._fits_host", lambda _, plan, **__: plan.checkpointing and plan.kept_layers < 5
    )
    tight = areno.train(tiny.recipe(tmp_path))
    assert (record(tight)["plan"]["checkpointing"], record(tight)["plan"]["kept_layers"]) == (True, 4)
    assert_identical(tight, roomy)
