import pytest
import torch

from areno import ops
from areno.ops.norm import closing_norm, rms_norm_of_stream
from tests.ops.accuracy import DTYPES, assert_accurate


def formula(x, weight, offset=0.0):
    return x / (x.square().mean(-1, keepdim=True) + 1e-3).sqrt() * (weight + offset)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(3, 7, 72), (2, 2304), (0, 16)])
def test_values_and_gradients_match_the_formula(shape, dtype, backend, device):
    x, weight = torch.randn(shape, device=device, dtype=dtype), torch.randn(shape[-1], device=device, dtype=dtype)
    assert_accurate(lambda x, w: ops.rms_norm(x, w, 1e-3, offset=1.0), lambda x, w: formula(x, w, 1.0), x, weight)


@pytest.mark.parametrize(
    "dtypes", [(torch.float32,) * 2, (torch.bfloat16,) * 2, (torch.bfloat16, torch.float32)], ids=str
)
def test_the_residual_is_added_first(dtypes, backend, device):
    x, residual = (torch.randn(9, 200, device=device, dtype=dtype)[:, 8:80] for dtype in dtypes)
    assert_accurate(
        lambda x, r, w: ops.rms_norm(x, w, 1e-3, residual=r),
        lambda x, r, w: (formula(x + r, w.to(r.dtype)), x + r),
        x,
        residual,
        torch.randn(72, device=device),
    )


@pytest.mark.parametrize("used", [slice(0, 2), slice(1, 2)], ids=["both", "stream alone"])
def test_the_gradient_that_bypasses_the_norm_is_added(used, backend, device):
    x, weight = torch.randn(5, 48, device=device), torch.randn(48, device=device)
    assert_accurate(
        lambda x: rms_norm_of_stream(x, None, weight, 1e-3, 0.0)[used], lambda x: (formula(x, weight), x * 1)[used], x
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("scalar", [None, 0.75])
def test_a_closing_norm_adds_to_the_stream_and_scales_it(scalar, dtype, backend, device):
    x, stream = torch.randn(2, 3, 5, 72, device=device, dtype=dtype)
    weight, factor = torch.randn(72, device=device, dtype=dtype), scalar and x.new_tensor([scalar])
    assert_accurate(
        lambda x, stream: closing_norm(x, stream, weight, factor, 1e-3, 0.0),
        lambda x, stream: (stream + formula(x, weight.to(x.dtype))) * (scalar or 1),
        x,
        stream,
    )


def test_the_weight_gradient_sums_over_more_rows_than_programs(monkeypatch, device):
    monkeypatch.setenv("ARENO_BACKEND", "triton")
    monkeypatch.setattr("areno.ops.norm.kernels.PARTIAL_SUMS", 3)
    x, weight = torch.randn(23, 1000, device=device), torch.randn(1000, device=device)
    assert_accurate(lambda x, w: ops.rms_norm(x, w, 1e-3), formula, x, weight)


def test_wrong_arguments_are_named():
    with pytest.raises(ValueError, match=r"weight: expected shape \[8\], got \[4\]"):
        ops.rms_norm(torch.zeros(2, 8), torch.zeros(4))
    with pytest.raises(ValueError, match="weight: expected a tensor on cpu, got one on meta"):
        ops.rms_norm(torch.zeros(2, 8), torch.zeros(8, device="meta"))
