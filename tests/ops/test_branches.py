"""The ops on a row of trees, against their definitions on each sequence alone."""

from functools import partial
from itertools import product

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from areno.data.prefixes import Forest
from areno.data.shared_batch import collate_shared
from areno.ops.attention import causal_attention
from areno.ops.convolution.branches import convolution_along_branches
from areno.ops.delta_rule.branches import delta_rule_along_branches
from areno.ops.picks import Picks, pick
from areno.ops.state_space.branches import ssd_along_branches
from tests.ops import test_attention, test_delta_rule
from tests.ops.accuracy import assert_accurate, outputs_and_gradients, relative_error
from tests.ops.recurrence import recurrence
from tests.trees import EVERYTHING, forked_rows

LONG = ((0, 0, 290), (0, 140, 150), (0, 140, 3), (1, 200, 20), (0, 2, 9), (0, 0, 30), (5, 30, 5))
"""Whole tiles of a trunk, whole tiles of a sibling to pass over, forks on three levels, and a second tree."""
SHORT = ((0, 0, 90), (0, 70, 20), (0, 70, 1), (1, 80, 9), (0, 2, 9), (0, 0, 7))


def paths(*interpreted):
    """Both backends in both dtypes. The interpreter is slow, so it takes only these dtypes, and a GPU the others."""
    return pytest.mark.parametrize(
        ("backend", "dtype"),
        [
            pytest.param(path, dtype, marks=() if path == "torch" or dtype in interpreted else pytest.mark.gpu)
            for path, dtype in product(["torch", "triton"], [torch.float32, torch.bfloat16])
        ],
        indirect=["backend"],
        ids=str,
    )


class Case:
    def __init__(self, forks, device, reach=3, **padding):
        rows, sharing = forked_rows(*forks), EVERYTHING._replace(reach=reach)
        self.device, self.forest = device, Forest(rows, sharing)
        self.documents = collate_shared(rows, sharing, **padding).to(device).documents
        self.tiles = self.documents.branches.tiles

    def draw(self, *shape, dtype=torch.float32):
        return torch.randn(1, self.forest.token_count, *shape, device=self.device).to(dtype)

    def alone(self, formula, count):
        """`formula` on each sequence by itself. Its first `count` arguments are by token."""

        def each(*inputs):
            out = None
            for path in self.forest.paths:
                path = torch.from_numpy(path).to(self.device)
                own = formula(*(x[:, path] for x in inputs[:count]), *inputs[count:])
                out = own.new_zeros(1, self.forest.token_count, *own.shape[2:]) if out is None else out
                out = out.index_copy(1, path, own)
            return out

        return each

    def in_tiles(self, op, count):
        def moved(x, picks):
            return pick(x.flatten(2), picks).unflatten(2, x.shape[2:])

        return lambda *x: moved(op(*(moved(y, self.tiles.spread) for y in x[:count]), *x[count:]), self.tiles.collected)


def assert_attends(case, dtype, dim, heads=2, kv_heads=1, **options):
    def formula(q, k, v, sinks):
        positions = torch.arange(q.shape[1], device=q.device)[None]
        return test_attention.formula(q, k, v, positions, sinks=sinks, **options)

    def attention(q, k, v, sinks):
        return causal_attention(q, k, v, case.documents, scale=0.3, sinks=sinks, **options)

    inputs = [*(case.draw(count, dim, dtype=dtype) for count in (heads, kv_heads, kv_heads)), torch.randn(heads)]
    inputs[3] = inputs[3].to(inputs[0])
    assert_accurate(attention, case.alone(formula, 3), *inputs)
    return attention, inputs


@paths(torch.bfloat16)
def test_attention_sees_what_leads_up_to_a_token(dtype, backend, device):
    options = {"window": 100, "softcap": 2.0} if dtype == torch.bfloat16 else {}
    assert_attends(Case(LONG, device), dtype, 16, **options)


@pytest.mark.parametrize("dim", [64, 256])
def test_attention_with_hoppers_tiles(dim, device, monkeypatch):
    monkeypatch.setenv("ARENO_BACKEND", "triton")
    for module in ("attention.kernels", "attention.wide", "heads") if device.type == "cpu" else ():
        monkeypatch.setattr(f"areno.ops.{module}.has_large_shared_memory", lambda x: True)
    assert_attends(Case(LONG, device), torch.bfloat16, dim, heads=1)


@pytest.mark.parametrize(("window", "heads"), [(None, 1), pytest.param(65, 2, marks=pytest.mark.gpu)])
def test_wide_heads_in_several_rounds(window, heads, device, monkeypatch):
    monkeypatch.setenv("ARENO_BACKEND", "triton")
    monkeypatch.setattr("areno.ops.attention.wide.SCRATCH_BYTES", 0)
    monkeypatch.setattr("areno.ops.attention.wide.NARROWEST_BAND", 128)
    monkeypatch.setattr("areno.ops.attention.kernels.WIDE", 16)
    assert_attends(Case(LONG, device), torch.bfloat16, 32, heads, window=window)


@pytest.mark.parametrize("window", [40, 1000])
def test_attention_visits_no_tile_of_another_branch(window, device):
    from areno.ops.attention.trees import Trees, listed

    documents = Case(((0, 0, 128), *[(0, 96, 32)] * 16), device).documents  # in tiles of 32: 3 for the trunk, 1 each
    visits = listed(Trees(documents.ends, documents.branches.positions), window, 32, 32, 20)[2]
    for own in (3, 19):
        expected = [0, 32, 64] if window == 1000 else [32 + 1, 64 + 1]
        assert visits[own, 1, : visits[own, 0, -1]].tolist() == [*expected, own * 32 + 1]


def assert_convolves(case, dtype, channels, width=4, silu=True):
    """x is a slice, with whatever padding the case has."""
    padding = len(case.tiles.collected.sources) - case.forest.token_count

    def formula(x, weight, bias):
        y = F.conv1d(F.pad(x[..., :channels].mT, (width - 1, 0)), weight[:, None], bias, groups=channels).mT
        return F.silu(y) if silu else y

    def convolution(x, weight, bias):
        padded = torch.cat([x, x[:, :padding]], 1)[..., :channels]
        slots = convolution_along_branches(padded, weight, bias, case.tiles, silu=silu)
        return pick(slots, case.tiles.collected)[:, : x.shape[1]]

    x = case.draw(channels + 16, dtype=dtype)
    inputs = x, torch.randn(channels, width).to(x), torch.randn(channels).to(x)
    assert_accurate(convolution, case.alone(formula, 1), *inputs)
    return convolution, inputs


@paths(torch.float32, torch.bfloat16)
@pytest.mark.parametrize(("width", "reach", "silu"), [(4, 3, True), (3, 9, False), (1, 0, True)])
def test_the_convolution_starts_from_the_trunks_last_inputs(width, reach, silu, dtype, backend, device):
    assert_convolves(Case(SHORT, device, reach, length=160, tile_count=11), dtype, 8, width, silu)


def assert_close_to(op, formula, inputs):
    truths = outputs_and_gradients(formula, [x.double() for x in inputs])
    errors = list(map(relative_error, outputs_and_gradients(op, inputs), truths))
    assert max(errors) <= test_delta_rule.ALLOWED[inputs[0].dtype], errors


@paths()
def test_ssd_starts_from_the_trunks_state(dtype, backend, device):
    """It has no kernel of its own."""

    def scan(x, dt, B, C, A, D, bias):
        return ssd_along_branches(x, dt, A, B, C, case.tiles, D=D, dt_bias=bias, dt_limit=(0.01, 0.3))

    def formula(x, dt, B, C, A, D, bias):
        return recurrence(x, dt, A, B, C, D, bias, limit=(0.01, 0.3))[0]

    case = Case(SHORT, device, tile_count=11)
    inputs = [case.draw(2, 16, dtype=dtype), case.draw(2), *(case.draw(1, 16, dtype=dtype) for _ in "BC")]
    per_head = [torch.tensor(values, device=device) for values in ([-0.1, -1.0], [0.5, -0.2], [-3.0, -2.0])]
    op, alone = case.in_tiles(scan, 4), case.alone(formula, 4)
    if dtype == torch.float32:
        assert_close_to(op, alone, inputs + per_head)
    else:  # a head's gradients are sums of the tokens' that may cancel, so their relative error is a matter of luck
        assert_close_to(lambda *x: op(*x, *per_head), lambda *x: alone(*x, *per_head), inputs)


def assert_follows_the_delta_rule(case, dtype, dim=16):
    inputs = test_delta_rule.draw(case.device, dtype, length=case.forest.token_count, dk=dim, dv=dim)
    own = case.tiles.own
    rule = case.in_tiles(
        lambda q, k, v, g, beta: delta_rule_along_branches(q, k, v, g * own, beta * own, case.tiles), 5
    )
    inputs[3] = inputs[3] / 5  # so that a state carries over several forks
    assert_close_to(rule, case.alone(lambda *x: test_delta_rule.recurrence(*x)[0], 5), inputs)
    return rule, inputs


@paths(torch.bfloat16)
def test_the_delta_rule_starts_from_the_trunks_state(dtype, backend, device, monkeypatch):
    for module in ("delta_rule.tiling", "heads") if device.type == "cpu" else ():
        monkeypatch.setattr(f"areno.ops.{module}.has_large_shared_memory", lambda x: True)
    assert_follows_the_delta_rule(Case(SHORT[:3] if dtype == torch.float32 else SHORT, device, tile_count=5), dtype)


def test_a_program_of_the_delta_rule_takes_one_job_after_another(device, monkeypatch):
    monkeypatch.setenv("ARENO_BACKEND", "triton")
    monkeypatch.setattr("areno.ops.delta_rule.fused.MULTIPROCESSORS", 1)
    assert_follows_the_delta_rule(Case(((0, 0, 9), (0, 4, 3), (0, 0, 8), (2, 5, 2)), device), torch.bfloat16)


def test_picks_take_copies_and_zeros(backend, device):
    sources = np.array([3, -1, 0, 3, 3, 19, *[5] * 14])
    picks = Picks(*(x.to(device) for x in Picks.of(sources, 20)))
    x = torch.randn(1, 20, 600, device=device)[..., :300].bfloat16()
    assert_accurate(partial(pick, picks=picks), lambda x: x[:, sources] * x.new_tensor(sources >= 0)[:, None], x)


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [64, 128, 256, 512])
def test_long_trees_are_accurate_and_repeat_bit_for_bit(dim):
    case = Case(((0, 0, 1100), *[(0, 1024, 130)] * 7, (3, 1100, 700), (0, 0, 300), (9, 77, 200)), "cuda")
    checked = [assert_attends(case, torch.bfloat16, dim, 8, 2, window=window) for window in (None, 300)]
    checked.append(assert_convolves(case, torch.bfloat16, 12 * dim))
    if dim <= 128:
        checked.append(assert_follows_the_delta_rule(case, torch.bfloat16, dim))
    for op, inputs in checked:
        assert all(map(torch.equal, outputs_and_gradients(op, inputs), outputs_and_gradients(op, inputs)))
