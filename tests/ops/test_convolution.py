import pytest
import torch
import torch.nn.functional as F

from areno.ops import causal_conv1d
from tests.ops.accuracy import DTYPES, assert_accurate


def formula(x, weight, bias=None, *, lengths, activation="silu"):
    """PyTorch's own convolution, on each document alone."""
    width = weight.shape[1]
    documents = (F.pad(document.mT, (width - 1, 0)) for document in x.split(lengths, 1))
    with torch.backends.cudnn.flags(enabled=False):
        y = torch.cat([F.conv1d(document, weight[:, None], bias, groups=len(weight)) for document in documents], 2).mT
    return F.silu(y) if activation else y


def numbered(lengths, device):
    """Neighbours differ, and that is all that marks a border: the numbers come again."""
    return (torch.arange(len(lengths)) % 2).repeat_interleave(torch.tensor(lengths)).to(device)


@pytest.mark.parametrize("dtype", DTYPES)
def test_documents_shorter_than_the_kernel_and_across_runs(backend, device, dtype):
    lengths = [1, 1, 2, 3, 25, 1, 30, 64, 2, 6]
    seq_idx = numbered(lengths, device)[None]
    inputs = [torch.randn(shape, device=device).to(dtype) for shape in [(1, 135, 24), (24, 4), (24,)]]
    assert_accurate(lambda *t: causal_conv1d(*t, seq_idx=seq_idx), lambda *t: formula(*t, lengths=lengths), *inputs)


@pytest.mark.parametrize(
    ("length", "channels", "width", "activation"), [(1, 8, 4, "silu"), (33, 260, 2, None), (5, 3, 1, "silu")]
)
def test_a_slice_of_a_batch_without_a_bias(backend, device, length, channels, width, activation):
    wide, weight = torch.randn(2, length, channels + 5, device=device), torch.randn(width, channels, device=device)
    assert_accurate(
        lambda x, w: causal_conv1d(x[..., 2:-3], w.T, activation=activation),
        lambda x, w: formula(x[..., 2:-3], w.T, lengths=length, activation=activation),
        wide,
        weight,
    )


def test_frozen_weights(backend, device):
    x, weight = torch.randn(1, 9, 8, device=device), torch.randn(8, 4, device=device)
    assert_accurate(lambda x: causal_conv1d(x, weight), lambda x: formula(x, weight.to(x), lengths=9), x)


def test_no_tokens(backend, device):
    x, weight = (torch.randn(shape, device=device, requires_grad=True) for shape in [(2, 0, 8), (8, 4)])
    causal_conv1d(x, weight, seq_idx=torch.zeros(2, 0, dtype=torch.int32, device=device)).sum().backward()
    assert x.grad.shape == x.shape
    assert not weight.grad.any()


def test_errors_name_the_argument():
    x = torch.zeros(2, 5, 8)
    with pytest.raises(ValueError, match=r"weight: expected shape \[8, width\], got \[8, 1, 4\]"):
        causal_conv1d(x, torch.zeros(8, 1, 4))
    with pytest.raises(ValueError, match="activation: expected 'silu' or None, got 'relu'"):
        causal_conv1d(x, torch.zeros(8, 4), activation="relu")
