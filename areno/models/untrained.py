"""Tokens that a base model has a row for, but never learnt to write, such as a chat template's end of turn.

Pretraining pushes the head's rows of all unseen tokens the same way, so they end up nearly equal. No change to the
hidden state can then favour one of them over the others, and LoRA alone would never teach the model to stop.
"""

from collections.abc import Sequence
from typing import Any

import torch

NEAR = 0.05
"""As a share of the median row's length. <|im_end|> is 0.015 from another row in SmolLM2-135M, and 0.145 once tuned."""
_ROWS_AT_ONCE = 8192


@torch.no_grad()
def untrained_tokens(model: Any, candidates: Sequence[int]) -> list[int]:
    """Those whose row in the head is next to another token's, to zero, or to the mean, which new rows often get."""
    head = model.get_output_embeddings().weight
    ids = torch.tensor([token for token in candidates if token < len(head)], dtype=torch.long, device=head.device)
    if not len(ids) or not head.is_floating_point():
        return []
    rows = head[ids].float()
    nearest, lengths, total = rows.norm(dim=1), [], torch.zeros_like(rows[0])
    for start in range(0, len(head), _ROWS_AT_ONCE):
        others = head[start : start + _ROWS_AT_ONCE].float()
        is_itself = ids[:, None] == torch.arange(start, start + len(others), device=head.device)
        nearest = nearest.minimum(torch.cdist(rows, others).masked_fill(is_itself, torch.inf).amin(1))
        lengths.append(others.norm(dim=1))
        total += others.sum(0)
    nearest = nearest.minimum((rows - total / len(head)).norm(dim=1))
    return ids[nearest <= NEAR * torch.cat(lengths).median()].tolist()
