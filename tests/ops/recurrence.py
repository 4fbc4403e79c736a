"""Mamba-2's scan as it is defined, one token at a time: the truth that every chunked form is held to."""

import torch
import torch.nn.functional as F


def recurrence(x, dt, A, B, C, D=None, dt_bias=None, state=None, *, softplus=True, limit=None, seq_idx=None):
    """y and the final state."""
    b, length, h, p = x.shape
    delta = dt if dt_bias is None else dt + dt_bias
    delta = F.softplus(delta) if softplus else delta
    delta = delta.clamp(*limit) if limit else delta
    kept = (delta * A).exp()
    if seq_idx is not None:
        kept = kept * F.pad(seq_idx[:, 1:] == seq_idx[:, :-1], (1, 0), value=True)[..., None]
    B, C = (t.repeat_interleave(h // t.shape[2], 2) for t in (B, C))
    state = x.new_zeros(b, h, p, B.shape[3]) if state is None else state
    steps = kept[..., None, None], (delta[..., None] * x)[..., None], B[..., None, :], C[..., None]
    ys = []
    for keep, value, key, query in zip(*(t.unbind(1) for t in steps), strict=True):
        state = torch.addcmul(keep * state, value, key)
        ys.append(state @ query)
    y = torch.stack(ys, 1).view(b, length, h, p)
    return (y if D is None else y + D[:, None] * x), state
