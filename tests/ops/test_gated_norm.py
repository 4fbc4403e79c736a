from functools import partial

import pytest
import torch
import torch.nn.functional as F

from areno.ops import gated_rms_norm
from tests.ops.accuracy import DTYPES, assert_accurate


def formula(x, gate, weight, eps, group_size, norm_before_gate):
    x = x if norm_before_gate else x * F.silu(gate)
    y = torch.cat([F.rms_norm(group, group.shape[-1:], eps=eps) for group in x.split(group_size or 999, -1)], -1)
    return y * weight * F.silu(gate) if norm_before_gate else y * weight


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("group_size", "norm_before_gate"), [(None, False), (40, False), (40, True)])
def test_both_orders_whole_and_in_groups(backend, device, dtype, group_size, norm_before_gate):
    options = {"eps": 0.01, "group_size": group_size, "norm_before_gate": norm_before_gate}
    inputs = [torch.randn(shape, device=device).to(dtype) for shape in [(2, 19, 120), (2, 19, 120), (120,)]]
    assert_accurate(partial(gated_rms_norm, **options), partial(formula, **options), *inputs)


def test_without_a_weight_it_is_the_gate_alone(backend, device):
    both = torch.randn(5, 1200, device=device)
    assert_accurate(lambda t: gated_rms_norm(*t.chunk(2, 1), None), lambda t: t[:, :600] * F.silu(t[:, 600:]), both)


def test_no_tokens(backend, device):
    x, weight = (torch.randn(shape, device=device, requires_grad=True) for shape in [(0, 8), (8,)])
    gated_rms_norm(x, x, weight, group_size=4).sum().backward()
    assert x.grad.shape == x.shape
    assert not weight.grad.any()


def test_groups_must_fill_the_width():
    with pytest.raises(ValueError, match="group_size: expected a divisor of the width 8, got 3"):
        gated_rms_norm(torch.zeros(8), torch.zeros(8), torch.zeros(8), group_size=3)
