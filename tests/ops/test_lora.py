from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from areno.ops.activation import Gate
from areno.ops.frozen.dense import Dense, lay_side_by_side, stacked
from areno.ops.frozen.fp8 import Fp8, quantize_rows
from areno.ops.frozen.nf4 import FourBit
from areno.ops.lora import Adapter, Projection, lora_linear, lora_mlp
from tests.ops.accuracy import DTYPES, assert_accurate, outputs_and_gradients, relative_error


def matrices(width, heights, rank, device, dtype):
    """Frozen weights, and the a and b of each in turn."""
    shapes = [shape for height in heights for shape in ((height, width), (rank, width), (height, rank))]
    drawn = [torch.randn(shape, device=device, dtype=dtype) / shape[1] ** 0.5 for shape in shapes]
    return drawn[::3], [x for i, x in enumerate(drawn) if i % 3]


def projection(weights, factors):
    return Projection(
        Dense(tuple(weights)), tuple(Adapter(*factors[2 * i : 2 * i + 2], 0.5 + i) for i in range(len(weights)))
    )


def formula(x, weights, factors):
    return torch.cat(
        [x @ w.to(x).T + (0.5 + i) * (x @ factors[2 * i].T) @ factors[2 * i + 1].T for i, w in enumerate(weights)], -1
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_siblings_match_their_separate_formulas(dtype, backend, device):
    weights, factors = matrices(40, (300, 24, 24), 6, device, dtype)
    x = torch.randn(2, 9, 40, device=device, dtype=dtype)
    assert_accurate(
        lambda x, *f: lora_linear(x, projection(weights, f)), lambda x, *f: formula(x, weights, f), x, *factors
    )


@torch.no_grad()
@pytest.mark.parametrize(
    ("dtype", "rows", "width", "heights", "rank"),
    [
        (torch.bfloat16, 3, 200, (70, 24, 8), 6),
        (torch.float16, 70, 40, (16,), 32),
        (torch.float32, 1, 64, (8, 40), 16),
        *(
            pytest.param(torch.bfloat16, rows, 2048, heights, rank, marks=pytest.mark.gpu)
            for rows, rank in [(16, 16), (32, 8), (64, 16), (64, 32), (128, 64)]
            for heights in [(2048, 512, 512), (8192, 8192)]
        ),
    ],
)
def test_a_decoding_step_matches_the_formulas(dtype, rows, width, heights, rank, backend, device, monkeypatch):
    """As in a run, the factors are in float32. The kernel reads them as they are."""
    if backend == "triton":
        monkeypatch.setattr("areno.ops.lora.stack_adapters", None)
    weights, factors = matrices(width, heights, rank, device, dtype)
    x = torch.randn(rows, 1, 2 * width, device=device, dtype=dtype)[..., :width]
    bias = torch.randn(sum(heights), device=device, dtype=dtype)
    actual = lora_linear(x, projection(weights, [factor.float() for factor in factors])._replace(bias=bias))
    truth = formula(x.double(), weights, [factor.double() for factor in factors]) + bias
    assert actual.shape == truth.shape
    assert relative_error(actual, truth) <= 2 * relative_error(formula(x, weights, factors) + bias, truth)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("rows", "heights", "rank"),
    [
        (75, (144, 144), 16),
        (3, (80,), 5),
        (0, (32, 32), 4),
        pytest.param(3001, (2064, 2064), 32, marks=pytest.mark.gpu),
    ],
)
def test_the_gated_mlp_matches_its_formula(rows, heights, rank, dtype, backend, device):
    (w1, f1), (w2, f2) = (
        matrices(48, heights, rank, device, dtype),
        matrices(sum(heights) // 2, (48,), rank, device, dtype),
    )

    def expected(x, *factors):
        gate, up = formula(x, w1, factors).chunk(2, -1)
        return formula(F.silu(gate) * up, w2, factors[-2:])

    x = torch.randn(rows, 48, device=device, dtype=dtype)
    assert_accurate(
        lambda x, *f: lora_mlp(x, projection(w1, f), projection(w2, f[-2:]), Gate("silu")), expected, x, *f1, *f2
    )


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
def test_a_checkpointed_mlp_does_not_repeat_its_last_product(backend, device):
    (w1, f1), (w2, f2) = (matrices(*shape, 4, device, torch.float32) for shape in [(16, (32, 32)), (32, (16,))])
    products = []

    class Counted(Dense):
        def forward(self, *operands):
            products.append(self.parts[0].shape)
            return super().forward(*operands)

    def mlp(x, *factors):
        first, second = projection(w1, factors), projection(w2, factors[-2:])
        return lora_mlp(x, first._replace(weight=Counted(w1)), second._replace(weight=Counted(w2)), Gate("silu"))

    inputs = [torch.randn(5, 16, device=device), *f1, *f2]
    actual = outputs_and_gradients(partial(checkpoint, mlp, use_reentrant=False), inputs)
    assert products == [(32, 16), (16, 32), (32, 16)]
    torch.testing.assert_close(actual, outputs_and_gradients(mlp, inputs), rtol=0, atol=0)


def test_siblings_side_by_side_are_stacked_without_a_copy():
    parts = [torch.randn(rows, 8) for rows in (4, 2, 2)]
    expected = torch.cat(parts)
    assert stacked(parts).data_ptr() != parts[0].data_ptr()
    lay_side_by_side(parts)
    assert stacked(parts).data_ptr() == parts[0].data_ptr()
    assert torch.equal(stacked(parts), expected)
    assert torch.equal(stacked([parts[0], parts[2]]), expected[[0, 1, 2, 3, 6, 7]])


@pytest.mark.parametrize("trained", [(True, True, True), (False, True, False)], ids=str)
def test_stacked_siblings_get_their_own_gradients(trained):
    parts = [torch.randn(rows, 8, requires_grad=wanted) for rows, wanted in zip((4, 2, 2), trained, strict=True)]
    lay_side_by_side(parts)
    matrix, upstream = stacked(parts), torch.randn(8, 8)
    assert matrix.data_ptr() == parts[0].data_ptr()
    matrix.backward(upstream)
    for part, expected in zip(parts, upstream.split([4, 2, 2]), strict=True):
        assert torch.equal(part.grad, expected) if part.requires_grad else part.grad is None


def test_fp8_products_are_as_close_as_three_bits_allow(device):
    weight = torch.randn(9008, 64, device=device) * torch.rand(9008, 1, device=device)
    x = (
        torch.randn(33, 64, device=device, dtype=torch.bfloat16)
        * torch.logspace(-6, 3, 33, device=device)[:, None].bfloat16()
    )
    values, scales = quantize_rows(weight)
    actual = outputs_and_gradients(lambda x: lora_linear(x, Projection(Fp8((values,), (scales,)))), [x])
    expected = outputs_and_gradients(lambda x: x @ weight.double().T, [x.double()])
    for ours, truth in zip(actual, expected, strict=True):
        assert max(map(relative_error, ours, truth)) < 0.06  # in every row, whatever its size


def test_the_gated_mlp_on_fp8_weights_stays_near_the_exact_one(backend, device):
    (w1, f1), (w2, f2) = (matrices(*shape, 16, device, torch.bfloat16) for shape in [(64, (128, 128)), (128, (64,))])

    def mlp(form, x, *factors):
        first, second = projection(w1, factors), projection(w2, factors[-2:])
        return lora_mlp(x, first._replace(weight=form(w1)), second._replace(weight=form(w2)), Gate("silu"))

    inputs = [torch.randn(40, 64, device=device, dtype=torch.bfloat16), *f1, *f2]
    actual = outputs_and_gradients(partial(mlp, lambda w: Fp8(*zip(*map(quantize_rows, w), strict=True))), inputs)
    expected = outputs_and_gradients(partial(mlp, Dense), [x.double() for x in inputs])
    assert max(map(relative_error, actual, expected)) < 0.08


@pytest.mark.parametrize(("kind", "nested", "dtype"), [("nf4", True, torch.bfloat16), ("fp4", False, torch.float32)])
def test_four_bit_weights_unpack_as_in_bitsandbytes(kind, nested, dtype, backend, device):
    functional = pytest.importorskip("bitsandbytes.functional")
    weights = [torch.randn(height, 72, device=device, dtype=dtype) for height in (300, 5)]
    packed = [functional.quantize_4bit(w, quant_type=kind, compress_statistics=nested) for w in weights]
    expected = torch.cat([functional.dequantize_4bit(*part) for part in packed])
    identity = torch.eye(72, device=device, dtype=dtype)
    assert relative_error(FourBit(*zip(*packed, strict=True)).forward(identity).T, expected) < 1e-4
