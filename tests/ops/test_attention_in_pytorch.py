"""The PyTorch path as a GPU without our attention kernels takes it: short documents together, long ones in blocks."""

import pytest
import torch

from areno.ops.attention import causal_attention, reference
from areno.ops.card import Card
from tests.ops.accuracy import assert_accurate
from tests.ops.test_attention import case, formula

ROWS = [(1, 2, 9, 1, 70, 5), (3, 40, 45)]
EVERY_KIND = [{}, {"window": 7}, {"window": 40, "softcap": 2.0}]


@pytest.fixture(autouse=True)
def _as_on_a_t4(monkeypatch):
    monkeypatch.setenv("ARENO_BACKEND", "torch")
    monkeypatch.setattr(reference, "_shares_heads", lambda *_: False)


@pytest.fixture
def small_blocks(monkeypatch):
    for name, size in {"BLOCK": 16, "CPU_SPAN": 48, "GPU_SPAN": 48}.items():
        monkeypatch.setattr(reference, name, size)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("options", EVERY_KIND, ids=str)
def test_spans_and_blocks_match_the_formula(small_blocks, options, dtype, device):
    positions, documents, qkv = case(ROWS, device, dtype, heads=4, kv_heads=2)
    assert_accurate(
        lambda *x: causal_attention(*x, documents, scale=0.3, **options),
        lambda *x: formula(*x, positions, **options),
        *qkv,
    )


def test_sinks_learn_from_every_block_also_when_compiled(small_blocks, device):
    positions, _, qkv = case([(40,)], device)
    attention = torch.compile(lambda q, k, v, s: causal_attention(q, k, v, None, scale=0.3, sinks=s), backend="eager")
    assert_accurate(attention, lambda q, k, v, s: formula(q, k, v, positions, sinks=s), *qkv, torch.randn(2).to(device))


@pytest.mark.parametrize("options", EVERY_KIND, ids=str)
def test_nothing_crosses_between_documents_that_share_a_call(small_blocks, options, device):
    _, documents, qkv = case(ROWS, device, torch.float16)
    qkv = [x.requires_grad_() for x in qkv]
    third = torch.zeros(documents.starts.shape, dtype=torch.bool, device=device)
    third[0, 3:12] = True
    out = causal_attention(*qkv, documents, scale=0.3, **options)[third]
    for gradient in torch.autograd.grad(out.sum(), qkv):
        assert gradient[third].any()
        assert not gradient[~third].any()
    others = [torch.where(third[..., None, None], x, 20 * torch.randn_like(x)) for x in qkv]
    assert torch.equal(causal_attention(*others, documents, scale=0.3, **options)[third], out)


def test_no_scores_are_kept_for_the_backward_pass(device):
    _, documents, qkv = case([(1500,)], device)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.untyped_storage()) or x, lambda x: x):
        causal_attention(*(x.requires_grad_() for x in qkv), documents, scale=0.3, softcap=5.0)
    assert 0 < sum({x.data_ptr(): x.nbytes() for x in kept}.values()) < 2 * sum(x.nbytes for x in qkv)


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"window": 1024}], ids=str)
def test_without_flash_attention_memory_stays_linear(monkeypatch, options):
    monkeypatch.undo()
    monkeypatch.setenv("ARENO_BACKEND", "torch")
    monkeypatch.setattr(Card, "of", lambda device: Card((7, 5)))
    monkeypatch.setattr(reference, "ANY_LENGTH", reference.ANY_LENGTH[1:])
    _, documents, qkv = case([(8192, 30, 50)], "cuda", torch.float16, dim=128, heads=8, kv_heads=2)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    causal_attention(*(x.requires_grad_() for x in qkv), documents, scale=0.3, **options).sum().backward()
    assert torch.cuda.max_memory_allocated() - before < 8 * 8192**2  # half of what the scores would take
