import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from areno.data import balance, micro_batches
from areno.data.batch import collate
from areno.data.packing import shared_size
from areno.data.prefixes import Forest, Sharing
from areno.data.shared_batch import collate_shared
from tests.trees import EVERYTHING, forked_rows, random_rows

ROWS = st.builds(random_rows, st.integers(0, 10**6), st.integers(2, 12), st.just(12), st.just(6))
SHARINGS = st.builds(Sharing, st.sampled_from([1, 5]), st.none(), st.sampled_from([None, 3]))


def groups(prompts, answers, prompt=100, answer=10):
    """Shuffled rows of answers after prompts."""
    forks = [(first, prompt, answer) for first in range(prompts) for _ in range(answers)]
    rows = forked_rows(*[(0, 0, prompt)] * prompts, *forks)[prompts:]
    return [rows[index] for index in np.random.RandomState(0).permutation(len(rows))]


def computed(split):
    return sorted(Forest(group, EVERYTHING).token_count for group in split)


@given(ROWS)
def test_each_distinct_prefix_is_one_token_that_sees_just_that_prefix(rows):
    batch = collate_shared(rows, EVERYTHING)
    ids, ends = batch.model_inputs["input_ids"][0].tolist(), batch.documents.ends[0].tolist()
    seen = [tuple(ids[key] for key in range(query + 1) if query < ends[key]) for query in range(len(ids))]
    sequences = [own.ids.tolist() for row in rows for own in row.sequences]
    assert sorted(seen) == sorted({tuple(own[: end + 1]) for own in sequences for end in range(len(own))})
    assert batch.model_inputs["position_ids"][0].tolist() == [len(prefix) - 1 for prefix in seen]

    plain = collate(rows)
    plain_ids, starts = plain.model_inputs["input_ids"][0].tolist(), plain.documents.starts[0].tolist()
    contexts = [tuple(plain_ids[starts[at] : at + 1]) for at in plain.predictors.tolist()]
    assert [seen[at] for at in batch.predictors.tolist()] == contexts
    assert torch.equal(batch.targets, plain.targets) and torch.equal(batch.owners, plain.owners)


@given(ROWS, ROWS, SHARINGS)
def test_padded_batches_have_the_same_shapes(rows, others, sharing):
    first, second = (
        collate_shared(own, sharing, length=999, target_count=512, tile_count=30) for own in (rows, others)
    )
    assert [(x.shape, x.dtype) for x in first.tensors()] == [(x.shape, x.dtype) for x in second.tensors()]


@given(ROWS, SHARINGS, st.integers(1, 200), st.integers(1, 4))
def test_each_row_is_in_one_micro_batch_and_the_budget_holds(rows, sharing, budget, devices):
    shares = balance(rows, devices, sharing)
    split = [group for share in shares for group in micro_batches(share, budget, sharing=sharing)]
    assert len(shares) == devices
    assert sorted(id(row) for group in split for row in group) == sorted(map(id, rows))
    assert all(len(group) == 1 or Forest(group, sharing).token_count <= budget for group in split)


def test_a_trunk_stays_with_its_branches_where_they_fit():
    rows = groups(4, 8)
    assert computed(micro_batches(rows, 400, sharing=EVERYTHING)) == [360, 360]
    assert computed(micro_batches(rows, 300, sharing=EVERYTHING)) == [180] * 4
    assert computed(balance(rows, 2, EVERYTHING)) == [360, 360]
    assert computed(balance(rows, 3, EVERYTHING)) == [180, 180, 360]


def test_a_trunk_is_repeated_where_they_do_not():
    rows = groups(1, 12)
    assert computed(micro_batches(rows, 150, sharing=EVERYTHING)) == [140] * 3
    assert computed(balance(rows, 4, EVERYTHING)) == [130] * 4


def test_a_short_prefix_and_a_batch_with_too_long_a_sequence_share_nothing():
    rows = groups(1, 2)
    counts = [Forest(rows, own).token_count for own in (Sharing(100), Sharing(101), Sharing(1, 110), Sharing(1, 109))]
    assert counts == [120, 220, 120, 220]


def test_many_short_branches_count_by_their_tiles():
    rows = groups(1, 28, answer=1)
    assert (shared_size(rows, EVERYTHING), shared_size(rows, Sharing(1, reach=3))) == (128, (2 + 28) * 64 // 1.5)
