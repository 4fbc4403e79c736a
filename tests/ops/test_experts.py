from functools import partial
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from areno.ops.activation import Gate
from areno.ops.experts import Projection, fused, routed_mlp
from areno.ops.experts.four_bit import LEVELS, FourBit, to_nf4
from areno.ops.lora.adapters import Adapter
from tests.ops.accuracy import assert_accurate, outputs_and_gradients

SWIGLU, GPT_OSS = Gate("silu"), Gate("quick_gelu", 7.0, shift=1.0, interleaved=True)
EXPERTS, SCALE = 4, 0.5
NF4_QUANTILES = [
    -1.0, -0.6961928, -0.5250731, -0.3949175, -0.2844414, -0.1847734, -0.0910500, 0.0,
    0.0795803, 0.1609302, 0.2461123, 0.3379152, 0.4407098, 0.5626170, 0.7229568, 1.0,
]  # fmt: skip


def choices(tokens, device):
    """Expert 0 gets no token, expert 1 a single one and expert 3 all of them."""
    return torch.tensor(([[1, 3]] + [[2, 3], [3, 2]] * tokens)[:tokens], device=device, dtype=torch.long).view(-1, 2)


def formula(x, chosen, shares, w1, w2, gate, bias1=None, bias2=None):
    """Every token through every expert."""
    z = torch.einsum("ti,eoi->teo", x, w1.to(x.dtype)) + (0 if bias1 is None else bias1)
    if gate == GPT_OSS:
        g, up = z[..., ::2].clamp(max=7), z[..., 1::2].clamp(-7, 7)
        h = g * torch.sigmoid(1.702 * g) * (up + 1)
    else:
        h = F.silu(z.chunk(2, -1)[0]) * z.chunk(2, -1)[1]
    y = torch.einsum("tei,eoi->teo", h, w2.to(x.dtype)) + (0 if bias2 is None else bias2)
    return (y[torch.arange(len(x), device=x.device)[:, None], chosen] * shares[..., None]).sum(1)


def draw(device, dtype, *shapes):
    return [(torch.randn(shape, device=device) / shape[-1] ** 0.5).to(dtype) for shape in shapes]


def adapted_inputs(device, dtype, tokens, width, inner, rank):
    """x, the shares and both adapters."""
    factors = [(EXPERTS, rank, width), (EXPERTS, 2 * inner, rank), (EXPERTS, rank, inner), (EXPERTS, width, rank)]
    x, shares = torch.randn(tokens, width, device=device), torch.rand(tokens, 2, device=device)
    return [x.to(dtype), shares.to(dtype), *draw(device, dtype, *factors)]


def adapted_op(chosen, w1, w2, gate):
    def op(x, shares, a1, b1, a2, b2):
        gate_up, down = Projection(w1, Adapter(a1, b1, SCALE)), Projection(w2, Adapter(a2, b2, SCALE))
        return routed_mlp(x, chosen, shares, gate_up, down, gate)

    return op


def adapted_formula(chosen, w1, w2, gate):
    return lambda x, shares, a1, b1, a2, b2: formula(
        x, chosen, shares, w1.to(x.dtype) + SCALE * b1 @ a1, w2.to(x.dtype) + SCALE * b2 @ a2, gate
    )


def four_bit(format, device, *shape):
    """Random weights, and their values by the format's definition."""
    codes = torch.randint(16, shape, device=device)
    if format == "nf4":
        scales = (0.1 + torch.rand(*shape[:2], shape[2] // (32 if shape[2] % 64 else 64), device=device) / 4).bfloat16()
        levels, factors = torch.tensor(NF4_QUANTILES, device=device).bfloat16().double()[codes], scales.double()
    else:
        scales = torch.randint(120, 124, (*shape[:2], shape[2] // 32), device=device, dtype=torch.uint8)
        sign, exponent, mantissa = 1 - 2 * (codes >> 3), codes >> 1 & 3, (codes & 1).double() / 2
        levels = sign * torch.where(exponent == 0, mantissa, (1 + mantissa) * 2.0 ** (exponent - 1))
        factors = 2 ** (scales.double() - 127)
    values = levels * factors.repeat_interleave(shape[2] // scales.shape[2], -1)
    return FourBit((codes[..., ::2] + 16 * codes[..., 1::2]).byte(), scales), values.bfloat16()


@pytest.mark.parametrize(
    ("dtype", "tokens", "width", "inner", "rank"),
    [(torch.bfloat16, 140, 136, 72, 16), (torch.float16, 5, 64, 128, 3), (torch.float32, 40, 20, 12, 40)],
)
def test_adapted_experts_match_float64(backend, device, dtype, tokens, width, inner, rank):
    weights = draw(device, dtype, (EXPERTS, 2 * inner, width), (EXPERTS, width, inner))
    arguments = choices(tokens, device), *weights, SWIGLU
    inputs = adapted_inputs(device, dtype, tokens, width, inner, rank)
    assert_accurate(adapted_op(*arguments), adapted_formula(*arguments), *inputs)


@pytest.mark.parametrize("gate", [SWIGLU, GPT_OSS], ids=["as Qwen stores them", "as gpt-oss does"])
def test_trained_weights_and_biases_match_float64(backend, device, gate):
    chosen = choices(37, device)

    def laid_out(weight):
        return weight.mT.contiguous().mT if gate == GPT_OSS else weight

    def op(x, shares, w1, w2, bias1, bias2):
        gate_up, down = Projection(laid_out(w1), bias=bias1), Projection(laid_out(w2), bias=bias2)
        return routed_mlp(x, chosen, shares, gate_up, down, gate)

    def truth(x, shares, w1, w2, bias1, bias2):
        return formula(x, chosen, shares, w1, w2, gate, bias1, bias2)

    shapes = (37, 72), (37, 2), (EXPERTS, 80, 72), (EXPERTS, 72, 40), (EXPERTS, 80), (EXPERTS, 72)
    x, *others = draw(device, torch.float32, *shapes)
    assert_accurate(op, truth, x * 40, *others)  # large enough to reach the clamp


@pytest.mark.parametrize(
    ("format", "gate", "dtype", "inner"),
    [("nf4", SWIGLU, torch.bfloat16, 96), ("mxfp4", GPT_OSS, torch.float16, 32)],
)
def test_quantized_experts_match_float64_on_their_dequantized_weights(backend, device, format, gate, dtype, inner):
    width = 64
    (q1, w1), (q2, w2) = (
        four_bit(format, device, EXPERTS, 2 * inner, width),
        four_bit(format, device, EXPERTS, width, inner),
    )
    assert torch.equal(q1.unpacked(), w1) and torch.equal(q2.unpacked(), w2)
    chosen, inputs = choices(20, device), adapted_inputs(device, dtype, 20, width, inner, 8)
    assert_accurate(adapted_op(chosen, q1, q2, gate), adapted_formula(chosen, w1, w2, gate), *inputs)


def test_a_checkpoint_gives_the_same_bits_and_does_not_repeat_the_last_product(device, monkeypatch):
    monkeypatch.setenv("ARENO_BACKEND", "triton")
    op = adapted_op(choices(5, device), *draw(device, torch.float32, (EXPERTS, 32, 16), (EXPERTS, 16, 16)), SWIGLU)
    inputs, sums = adapted_inputs(device, torch.float32, 5, 16, 16, 4), Mock(wraps=fused.sum_parts)
    expected = outputs_and_gradients(op, inputs)
    monkeypatch.setattr(fused, "sum_parts", sums)
    assert all(map(torch.equal, outputs_and_gradients(partial(checkpoint, op, use_reentrant=False), inputs), expected))
    assert sums.call_count == 2  # of y and of dx


def test_nf4_rounds_each_weight_to_its_nearest_level():
    weight = torch.randn(3, 16, 128).bfloat16()
    weight[1, 2] = 0
    blocks = weight.double().unflatten(-1, (2, 64))
    candidates = blocks.abs().amax(-1)[..., None, None] * torch.tensor(LEVELS["nf4"]).double()
    least = (candidates - blocks[..., None]).abs().amin(-1).flatten(-2)
    error = (to_nf4(weight).unpacked().double() - weight.double()).abs()
    assert (error <= least + (weight.abs() + least) * 2**-8).all()


def test_no_tokens_give_zero_gradients(backend, device):
    weights = draw(device, torch.float32, (EXPERTS, 32, 16), (EXPERTS, 16, 16))
    op = adapted_op(choices(0, device), *weights, SWIGLU)
    y, *gradients = outputs_and_gradients(op, adapted_inputs(device, torch.float32, 0, 16, 16, 4))
    assert y.shape == (0, 16) and not any(gradient.any() for gradient in gradients)
