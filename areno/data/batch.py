"""Rows as the tensors of one forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from areno.data.rows import IGNORED, Row


@dataclass(frozen=True, eq=False)
class Batch:
    """B sequences padded to T tokens, or all of them packed end to end with B = 1. Every tensor is int64."""

    input_ids: torch.Tensor
    """[B, T]"""
    position_ids: torch.Tensor
    """[B, T], restarting at 0 with each sequence."""
    attention_mask: torch.Tensor | None
    """[B, T], 0 on padding. None when packed."""
    rows: torch.Tensor
    """[N]: the index in the flattened [B * T] of each token whose successor is trained."""
    targets: torch.Tensor
    """[N]: those successors."""
    owners: torch.Tensor
    """[N]: which sequence each belongs to, counted through the rows in order."""
    token_count: int
    """Tokens without padding."""
    target_count: int
    """N without padding."""

    def to(self, device: torch.device | str) -> "Batch":
        def moved(tensor: torch.Tensor) -> Any:
            if tensor.is_cpu and torch.device(device).type == "cuda":
                return tensor.pin_memory().to(device, non_blocking=True)  # an unpinned copy waits for the GPU's queue
            return tensor.to(device)

        return replace(self, **{name: moved(value) for name, value in vars(self).items() if torch.is_tensor(value)})


def collate(
    rows: Sequence[Row], *, packing: bool = True, pad_id: int = 0, length: int = 0, target_count: int = 0
) -> Batch:
    """Lays out at least one row. T and N are padded up to `length` and `target_count`, for CUDA graphs' sake.

    Padding is known by its position, so `pad_id` may be any token. A padded target is `IGNORED`, at row 0 of owner 0.
    """
    sequences = [sequence for row in rows for sequence in row.sequences]
    lengths = np.array([len(sequence) for sequence in sequences])
    total, longest = int(lengths.sum()), int(lengths.max())
    shape = (1, max(total, length)) if packing else (len(sequences), max(longest, length))
    starts = lengths.cumsum() - lengths if packing else np.arange(len(sequences)) * shape[1]

    ids = np.full(shape[0] * shape[1], pad_id, dtype=np.int64)
    positions, real = np.zeros_like(ids), np.zeros_like(ids)
    for start, sequence in zip(starts, sequences, strict=True):
        place = slice(start, start + len(sequence))
        ids[place], positions[place], real[place] = sequence.ids, np.arange(len(sequence)), 1
    if packing:
        # The padding forms documents of its own, none longer than a real one: learned positions have an end.
        positions[total:] = np.arange(len(ids) - total) % longest
    else:
        positions = np.tile(np.arange(shape[1]), shape[0])

    predictors = [start + np.flatnonzero(s.trained[1:]) for start, s in zip(starts, sequences, strict=True)]
    flat = np.concatenate(predictors)
    owners = np.repeat(np.arange(len(sequences)), [len(indices) for indices in predictors])
    padding = (0, max(0, target_count - len(flat)))
    return Batch(
        input_ids=torch.from_numpy(ids).view(shape),
        position_ids=torch.from_numpy(positions).view(shape),
        attention_mask=None if packing else torch.from_numpy(real).view(shape),
        rows=torch.from_numpy(np.pad(flat, padding)),
        targets=torch.from_numpy(np.pad(ids[flat + 1], padding, constant_values=IGNORED)),
        owners=torch.from_numpy(np.pad(owners, padding)),
        token_count=total,
        target_count=len(flat),
    )
