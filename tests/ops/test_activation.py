import math

import pytest
import torch

from areno import ops
from areno.ops.activation import Gate, activate, activate_and_mul
from tests.ops.accuracy import DTYPES, assert_accurate, relative_error


def silu(x):
    return x * torch.sigmoid(x)


def gelu(x):
    return x * 0.5 * (1 + torch.erf(x / math.sqrt(2)))


def gelu_tanh(x):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def gated(function):
    return lambda x: function(x[..., : x.shape[-1] // 2]) * x[..., x.shape[-1] // 2 :]


def clamped_and_interleaved(x):
    gate, up = x[..., ::2].clamp(max=2), x[..., 1::2].clamp(-2, 2)
    return gate * torch.sigmoid(1.702 * gate) * (up + 1)


CASES = {
    "silu": (ops.silu, silu),
    "sigmoid": (ops.sigmoid, torch.sigmoid),
    "softplus": (ops.softplus, lambda x: torch.logaddexp(x, torch.zeros_like(x))),
    "gelu": (ops.gelu, gelu),
    "gelu_tanh": (lambda x: ops.gelu(x, "tanh"), gelu_tanh),
    "relu2": (lambda x: activate(x, "relu2"), lambda x: x.clamp(min=0) ** 2),
    "silu_and_mul": (ops.silu_and_mul, gated(silu)),
    "gelu_and_mul": (ops.gelu_and_mul, gated(gelu)),
    "gelu_tanh_and_mul": (ops.gelu_tanh_and_mul, gated(gelu_tanh)),
    "gpt_oss": (lambda x: activate_and_mul(x, Gate("quick_gelu", 2.0, 1.0, True)), clamped_and_interleaved),
}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_match_the_formula(name, dtype, backend, device):
    assert_accurate(*CASES[name], 2 * torch.randn(3, 5, 74, device=device, dtype=dtype))


@pytest.mark.parametrize(("dtype", "width"), [(torch.bfloat16, 1100), (torch.float32, 3)], ids=str)
def test_a_gate_before_a_trained_projection(dtype, width, device):
    from areno.ops.activation.linear import GatedLinear

    def formula(x, weight, bias):
        return torch.nn.functional.linear(gated(silu)(x), weight, bias)

    inputs = (torch.randn(shape, device=device).to(dtype) for shape in [(5, 2 * width), (8, width), (8,)])
    assert_accurate(lambda *tensors: GatedLinear.apply(*tensors, Gate("silu")), formula, *inputs)


@pytest.mark.parametrize("name", ["sigmoid", "silu_and_mul"])
@pytest.mark.parametrize(
    "view",
    [lambda x: x[:0], lambda x: x[0], lambda x: x[:, 6:44], lambda x: x[:, ::2], lambda x: x.T[:7], lambda x: x],
    ids=["empty", "vector", "slice", "strided", "transposed", "wide"],
)
def test_any_view_will_do(name, view, backend, device):
    assert_accurate(*CASES[name], view(torch.randn(4, 2200, device=device)))


@pytest.mark.filterwarnings("ignore:overflow encountered")
@pytest.mark.parametrize("name", ["silu", "sigmoid", "softplus", "gelu", "gelu_tanh"])
def test_extreme_inputs_keep_finite_values_and_gradients(name, backend, device):
    assert_accurate(*CASES[name], torch.tensor([-1e4, -100, -20.5, 0, 19.5, 20.5, 100, 1e4], device=device))


def test_softplus_keeps_its_relative_precision_far_below_zero(backend, device):
    x = torch.linspace(-40, -5, 36, device=device)
    torch.testing.assert_close(ops.softplus(x).double(), x.double().exp().log1p(), rtol=1e-5, atol=0)


def test_gelu_is_exact_to_float32_at_every_point(backend, device):
    x = torch.linspace(-12, 12, 20001, device=device)
    assert ((ops.gelu(x) - gelu(x.double())).abs() <= 4e-7 * x.abs()).all()


@pytest.mark.parametrize("name", CASES)
def test_a_nan_is_handed_on(name, backend, device):
    assert CASES[name][0](torch.full((4,), math.nan, device=device)).isnan().all()


@pytest.mark.parametrize("form", ["gelu", Gate("gelu")])
def test_the_backward_kernel_takes_a_float32_gradient(form, device):
    from areno.ops.activation.kernels import launch

    x = torch.randn(5, 64, device=device, dtype=torch.bfloat16)
    wide = x.double().requires_grad_()
    y = gelu(wide) if form == "gelu" else gated(gelu)(wide)
    dy = torch.randn(y.shape, device=device)
    dx = launch(x, dy, form)
    assert dx.dtype == torch.bfloat16
    assert relative_error(dx, torch.autograd.grad(y, wide, dy.double())[0]) < 2**-8


def test_float64_stays_float64(backend):
    assert torch.autograd.gradcheck(ops.silu_and_mul, torch.randn(2, 6, dtype=torch.float64, requires_grad=True))


def test_wrong_arguments_are_named():
    with pytest.raises(ValueError, match=r"x: expected an even last dimension.*\[2, 5\]"):
        ops.silu_and_mul(torch.zeros(2, 5))
    with pytest.raises(TypeError, match=r"x: expected dtype .* got torch.int64"):
        ops.silu(torch.arange(3))
    with pytest.raises(ValueError, match="approximate: expected 'none' or 'tanh', got 'fast'"):
        ops.gelu(torch.zeros(2), "fast")


def test_an_unknown_backend_is_an_error(monkeypatch):
    monkeypatch.setenv("ARENO_BACKEND", "cuda")
    with pytest.raises(ValueError, match="ARENO_BACKEND: expected auto, triton or torch, got 'cuda'"):
        ops.silu(torch.zeros(2))


@pytest.mark.gpu
def test_offsets_pass_two_to_the_31():
    x = torch.empty(2**17 + 8, 2**14, device="cuda", dtype=torch.bfloat16)
    x[-8:].normal_()
    assert torch.equal(ops.silu_and_mul(x)[-8:], ops.silu_and_mul(x[-8:].clone()))
