"""The causal convolution in plain PyTorch, as a sum of shifted copies."""

import torch
import torch.nn.functional as F
from torch import Tensor

from areno.ops.backend import widen


def causal_conv1d(x: Tensor, weight: Tensor, bias: Tensor | None, seq_idx: Tensor | None, silu: bool) -> Tensor:
    length, width = x.shape[1], weight.shape[1]
    padded, taps = F.pad(widen(x), (0, 0, width - 1, 0)), widen(weight).unbind(1)
    y = padded[:, width - 1 :] * taps[-1]
    linked = x.new_ones((), dtype=torch.bool)
    for shift in range(1, width):
        window = slice(width - 1 - shift, width - 1 - shift + length)
        earlier = padded[:, window]
        if seq_idx is not None:
            linked = linked & (F.pad(seq_idx, (width - 1, 0))[:, window] == seq_idx)[..., None]
            earlier = earlier.masked_fill(~linked, 0.0)
        y = torch.addcmul(y, earlier, taps[-1 - shift])
    if bias is not None:
        y = y + bias
    return (F.silu(y) if silu else y).to(x.dtype)
