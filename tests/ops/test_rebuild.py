import gc
import weakref

import pytest
import torch

from areno import ops
from areno.ops.activation import Gate
from areno.ops.attention import causal_attention
from areno.ops.lora import lora_linear, lora_mlp
from areno.ops.rotary import HeadNorm, split_and_rope
from tests.ops.test_lora import matrices, projection

NORMS = {
    "plain": lambda x, weight: ops.rms_norm(x, weight),
    "after an add": lambda x, weight: ops.rms_norm(x, weight, residual=x.flip(0))[0],
    "gated": lambda x, weight: ops.gated_rms_norm(x, x.flip(0), weight),
}


@pytest.fixture
def case(device, monkeypatch):
    """An input, a norm's weight, two layers to follow the norm, and the adapter that reads its output."""
    monkeypatch.setenv("ARENO_BACKEND", "triton")
    (w1, f1), (w2, f2) = (matrices(32, (height,), 4, device, torch.bfloat16) for height in (64, 32))
    x, first, second = torch.randn(2, 5, 32).to(w1[0]), projection(w1, f1), projection(w2, f2)
    layers = [lambda y: lora_linear(y, first), lambda y: lora_mlp(y, first, second, Gate("silu"))]
    return x.requires_grad_(), torch.randn(32).to(x), layers, f1[0].requires_grad_()


@pytest.mark.parametrize("norm", NORMS.values(), ids=NORMS)
def test_a_norms_output_is_not_kept_and_the_gradient_is_the_same(norm, case):
    x, weight, layers, a = case
    for layer in layers:
        y = norm(x, weight)
        kept, rebuilt, memory = layer(y.clone()), layer(y), weakref.ref(y.untyped_storage())
        del y
        if not x.is_cuda:
            gc.collect()  # Triton's interpreter leaves a kernel's arguments in reference cycles
        assert memory() is None
        assert torch.equal(*(torch.autograd.grad(out.sum(), a)[0] for out in (kept, rebuilt)))


@pytest.mark.parametrize("gated", [False, True])
def test_normalised_queries_are_not_kept(gated, device, monkeypatch):
    monkeypatch.setenv("ARENO_BACKEND", "triton")
    qkv = torch.randn(1, 9, 6, 16, device=device, requires_grad=True)
    (cos, sin), weights = torch.randn(2, 9, 8, device=device), torch.randn(2, 16, device=device)
    q, k, v, _ = split_and_rope(qkv, cos, sin, 1, HeadNorm(*weights, 1e-6, 0.0), gated)
    kept, rebuilt = (causal_attention(x, k, v, None, scale=0.2) for x in (q.clone(), q.transpose(1, 2).transpose(1, 2)))
    memory = weakref.ref(q.untyped_storage())
    del q
    gc.collect()  # Triton's interpreter leaves cycles
    assert memory() is None
    assert torch.equal(*(torch.autograd.grad(out.square().sum(), qkv, retain_graph=True)[0] for out in (kept, rebuilt)))


def test_an_output_that_was_changed_in_place_is_kept(case):
    x, weight, (layer, _), a = case
    changed, expected = ops.rms_norm(x, weight).add_(1), ops.rms_norm(x, weight) + 1
    assert torch.equal(*(torch.autograd.grad(layer(y).sum(), a)[0] for y in (changed, expected)))
