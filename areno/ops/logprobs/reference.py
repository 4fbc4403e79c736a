"""From a chunk of logits to log-probabilities and their gradient, in plain PyTorch."""

import torch
from torch import Tensor

from areno.ops.backend import widen

IGNORED = -100


def pick(logits: Tensor, targets: Tensor, scale: float, softcap: float | None, upstream: Tensor | None) -> Tensor:
    """The log-probability of each target. With `upstream` [rows], `logits` is overwritten by its own gradient."""
    z = widen(logits) * scale if scale != 1 else widen(logits)
    if softcap is not None:
        z = torch.tanh(z / softcap) * softcap
    kept, index = targets != IGNORED, targets.masked_fill(targets == IGNORED, 0).long()[:, None]
    distribution = z.log_softmax(-1)
    logprobs = distribution.gather(1, index)
    if upstream is not None:
        gradient = distribution.exp_().scatter_(1, index, logprobs.expm1())
        if softcap is not None:
            gradient *= 1 - (z / softcap).square()
        torch.mul(gradient, (-scale * upstream * kept)[:, None], out=logits)
    return logprobs[:, 0].masked_fill(~kept, 0)
