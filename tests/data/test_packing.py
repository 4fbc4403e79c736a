import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from areno.data import IGNORED, Row, TokenSequence, balance, micro_batches
from areno.data.batch import collate
from areno.ops.attention.documents import Documents

TOKENS = st.lists(st.tuples(st.integers(0, 5), st.booleans()), min_size=1, max_size=12)
SEQUENCES = st.builds(
    lambda pairs, side: TokenSequence(np.int32([id for id, _ in pairs]), np.bool_([on for _, on in pairs]), side),
    TOKENS,
    st.integers(0, 1),
)
ROWS = st.lists(
    st.lists(SEQUENCES, min_size=1, max_size=3).map(lambda own: Row(tuple(sorted(own, key=lambda one: one.side)))),
    max_size=14,
)


def rows_of(*lengths):
    return [Row((TokenSequence(np.zeros(length, np.int32), np.ones(length, bool)),)) for length in lengths]


@given(ROWS, st.integers(1, 60), st.booleans())
def test_each_row_is_in_one_micro_batch_and_the_budget_holds(rows, budget, packing):
    groups = micro_batches(rows, budget, packing=packing)
    assert sorted(id(row) for group in groups for row in group) == sorted(map(id, rows))
    for group in groups:
        assert len(group) == 1 or collate(group, packing=packing).model_inputs["input_ids"].numel() <= budget


def test_micro_batches_are_few_and_even():
    groups = micro_batches(rows_of(6, 5, 4, 3, 2, 2), 20)
    assert sorted(sum(row.token_count for row in group) for group in groups) == [11, 11]


@given(ROWS, st.integers(1, 5))
def test_devices_differ_by_at_most_one_row_of_tokens(rows, devices):
    shares = balance(rows, devices)
    loads = [sum(row.token_count for row in share) for share in shares]
    assert len(shares) == devices
    assert sorted(id(row) for share in shares for row in share) == sorted(map(id, rows))
    assert max(loads) - min(loads) <= max((row.token_count for row in rows), default=0)


@given(ROWS.filter(len), st.booleans(), st.integers(0, 200), st.integers(0, 200))
def test_a_batch_predicts_each_trained_token_from_its_own_sequence(rows, packing, length, target_count):
    batch = collate(rows, packing=packing, pad_id=3, length=length, target_count=target_count)
    sequences = [sequence for row in rows for sequence in row.sequences]
    sides = [side for row in rows for side in row.sides]
    expected = [
        (owner, sequence.ids[:at].tolist(), sequence.ids[at])
        for owner, side in enumerate(sides)
        for sequence in side
        for at in range(1, len(sequence))
        if sequence.trained[at]
    ]
    inputs = batch.model_inputs
    ids, positions = inputs["input_ids"].flatten().tolist(), inputs["position_ids"].flatten().tolist()
    found = [
        (owner, ids[at - positions[at] : at + 1], target)
        for owner, at, target in torch.stack([batch.owners, batch.predictors, batch.targets], 1).tolist()
        if target != IGNORED
    ]
    assert found == expected
    assert (batch.target_count, len(batch.targets)) == (len(expected), max(len(expected), target_count))
    assert inputs["input_ids"].shape[1] >= length
    borders = Documents.from_positions(inputs["position_ids"])
    torch.testing.assert_close(batch.documents[:3], borders[:3])
    assert batch.documents.longest == (borders.ends - borders.starts).max()
    counted = batch.sum_by_side((batch.targets != IGNORED).long())
    assert counted.tolist() == [sum(sequence.trained[1:].sum() for sequence in side) for side in sides]
    if packing:
        assert "attention_mask" not in inputs
        assert positions[batch.token_count :][:1] in ([], [0])
        assert max(positions) < max(map(len, sequences))
    else:
        assert inputs["attention_mask"].sum(1).tolist() == list(map(len, sequences))
