import pytest
import torch

from areno.ops.attention import Documents, causal_attention
from tests.ops.accuracy import DTYPES, assert_accurate, outputs_and_gradients


def formula(q, k, v, positions, window=None, softcap=None, sinks=None):
    index = torch.arange(q.shape[1], device=q.device)
    distance = index[:, None] - index
    visible = (distance >= 0) & (distance <= positions[:, None, :, None]) & (distance < (window or len(index)))
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * 0.3
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    scores = scores.masked_fill(~visible, -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        total = torch.logaddexp(total, sinks[:, None, None])
    return torch.einsum("bhqk,bkhd->bqhd", (scores - total).exp(), v)


def case(rows, device, dtype=torch.float32, dim=16, heads=2, kv_heads=1):
    positions = torch.stack([torch.cat([torch.arange(n) for n in lengths]) for lengths in rows]).to(device)
    qkv = [
        torch.randn(*positions.shape, count, dim, device=device, dtype=dtype) for count in (heads, kv_heads, kv_heads)
    ]
    return positions, Documents.from_positions(positions), qkv


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_documents_match_the_formula(dtype, backend, device):
    positions, documents, qkv = case([(1, 2, 61, 1, 200), (128, 137)], device, dtype)
    assert_accurate(lambda *x: causal_attention(*x, documents, scale=0.3), lambda *x: formula(*x, positions), *qkv)


@pytest.mark.parametrize("dim", [20, 24, 128, 256, 512])
def test_hoppers_tiles_and_copy_engine(dim, device, monkeypatch):
    monkeypatch.setenv("ARENO_BACKEND", "triton")
    for module in ("attention.kernels", "attention.wide", "heads") if device.type == "cpu" else ():
        monkeypatch.setattr(f"areno.ops.{module}.has_large_shared_memory", lambda x: True)
    positions, documents, qkv = case([(3, 290), (140, 153)], device, torch.bfloat16, dim)
    assert_accurate(lambda *x: causal_attention(*x, documents, scale=0.3), lambda *x: formula(*x, positions), *qkv)


@pytest.mark.parametrize(("heads", "dim", "length"), [(16, 16, 70), pytest.param(16, 128, 1500, marks=pytest.mark.gpu)])
def test_eight_query_heads_to_a_key_head_and_a_long_rows_tiles(heads, dim, length, device, monkeypatch):
    monkeypatch.setenv("ARENO_BACKEND", "triton")
    monkeypatch.setattr("areno.ops.stash.LONG_ROW", 8)
    positions, documents, qkv = case([(3, length)], device, torch.bfloat16, dim, heads, kv_heads=2)
    assert_accurate(lambda *x: causal_attention(*x, documents, scale=0.3), lambda *x: formula(*x, positions), *qkv)


@pytest.mark.parametrize(("window", "softcap"), [(1, None), (5, 2.0), (100, None)])
def test_windows_caps_and_sinks_match_the_formula(window, softcap, backend, device):
    positions, documents, qkv = case([(7, 190)], device, dim=24)
    assert_accurate(
        lambda q, k, v, s: causal_attention(q, k, v, documents, scale=0.3, window=window, softcap=softcap, sinks=s),
        lambda q, k, v, s: formula(q, k, v, positions, window, softcap, s),
        *qkv,
        torch.randn(2, device=device),
    )


@pytest.mark.parametrize(("dim", "v_dim"), [(24, 16), (16, 48), (192, 128), (72, 320)])
def test_values_of_another_width(dim, v_dim, backend, device):
    positions, documents, (q, k, _) = case([(7, 70)], device, torch.bfloat16, dim)
    v = torch.randn(*k.shape[:3], v_dim).to(k)
    assert_accurate(lambda *x: causal_attention(*x, documents, scale=0.3), lambda *x: formula(*x, positions), q, k, v)


@pytest.mark.parametrize(("window", "softcap"), [(None, None), (1, None), (65, 9.0)])
def test_wide_heads_in_several_rounds(window, softcap, device, monkeypatch):
    """The scratch holds two tiles of keys, for one group of heads at a time."""
    monkeypatch.setenv("ARENO_BACKEND", "triton")
    monkeypatch.setattr("areno.ops.attention.wide.SCRATCH_BYTES", 0)
    monkeypatch.setattr("areno.ops.attention.wide.NARROWEST_BAND", 128)
    monkeypatch.setattr("areno.ops.attention.kernels.WIDE", 16)
    positions, documents, qkv = case([(5, 200), (128, 77)], device, torch.bfloat16, dim=32, heads=4, kv_heads=2)
    assert_accurate(
        lambda q, k, v, s: causal_attention(q, k, v, documents, scale=0.3, window=window, softcap=softcap, sinks=s),
        lambda q, k, v, s: formula(q, k, v, positions, window, softcap, s),
        *qkv,
        torch.randn(4).to(qkv[0]),
    )


def test_without_documents_each_row_is_one(backend, device):
    positions, _, qkv = case([(33,), (33,)], device, heads=4, kv_heads=2)
    assert_accurate(lambda *x: causal_attention(*x, None, scale=0.3), lambda *x: formula(*x, positions), *qkv)


def test_borders_are_wherever_the_position_does_not_go_up_by_one():
    documents = Documents.from_positions(torch.tensor([[5, 6, 0, 0, 1, 2, 7]]))
    assert documents.seq_idx.tolist() == [[0, 0, 1, 2, 2, 2, 3]]
    assert documents.starts.tolist() == [[0, 0, 2, 3, 3, 3, 6]]
    assert documents.ends.tolist() == [[2, 2, 3, 6, 6, 6, 7]]


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [64, 96, 128, 192, 256, 512])
def test_long_rows_are_accurate_and_repeat_bit_for_bit(dim):
    positions, documents, qkv = case([(700, 3, 1345)], "cuda", torch.bfloat16, dim, heads=8, kv_heads=2)

    def attention(*qkv):
        return causal_attention(*qkv, documents, scale=0.3)

    assert_accurate(attention, lambda *x: formula(*x, positions), *qkv)
    assert all(map(torch.equal, outputs_and_gradients(attention, qkv), outputs_and_gradients(attention, qkv)))
