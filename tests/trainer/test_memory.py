"""The shapes that CUDA graphs are captured at."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from areno.trainer.graphs import Shape
from areno.trainer.memory import GRAIN, MOST_GRAPHS, graph_shapes

passes = st.integers(2, 5000).flatmap(lambda tokens: st.builds(Shape, st.just(tokens), st.integers(1, tokens - 1)))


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
