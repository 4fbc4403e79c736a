"""Rows as the tensors of one forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from areno.compat import tree_leaves, tree_map_only
from areno.data.rows import IGNORED, Row
from areno.ops.attention.documents import Documents


@dataclass(frozen=True, eq=False)
class Batch:
    """B sequences padded to T tokens, or all of them packed end to end with B = 1. N of the tokens are trained."""

    model_inputs: dict[str, Tensor]
    """The keyword arguments of the model's forward pass. Nothing on the way there reads them."""
    documents: Documents
    """Where each sequence begins and ends. The model's positions need not show that."""
    predictors: Tensor
    """int64 [N]: the index in the flattened [B * T] of each token whose successor is trained."""
    targets: Tensor
    """int64 [N]: those successors."""
    owners: Tensor
    """int64 [N]: which side each belongs to, counted through the rows in order. See `Row.sides`."""
    side_count: int
    token_count: int
    """Tokens without padding. One that several sequences share counts once."""
    target_count: int
    """N without padding."""

    def sum_by_side(self, values: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """[N] to [sides]. It adds in a fixed order, where `index_add` on a GPU would not repeat bit for bit."""
        owned = self.owners == torch.arange(self.side_count, device=values.device)[:, None]
        return torch.where(owned, values, 0).sum(1, dtype=dtype)

    def tensors(self) -> list[Tensor]:
        return [leaf for leaf in tree_leaves(vars(self)) if isinstance(leaf, Tensor)]

    def to(self, device: torch.device | str) -> "Batch":
        def moved(tensor: Tensor) -> Tensor:
            if tensor.is_cpu and torch.device(device).type == "cuda":
                return tensor.pin_memory().to(device, non_blocking=True)  # an unpinned copy waits for the GPU's queue
            return tensor.to(device)

        return Batch(**tree_map_only(Tensor, moved, vars(self)))


def collate(
    rows: Sequence[Row], *, packing: bool = True, pad_id: int = 0, length: int = 0, target_count: int = 0
) -> Batch:
    """Lays out at least one row. T and N are padded up to `length` and `target_count`, for CUDA graphs' sake.

    Padding is known by its position, so `pad_id` may be any token. A padded target is `IGNORED`, at token 0 of owner 0.
    """
    sequences = [sequence for row in rows for sequence in row.sequences]
    lengths = np.array([len(sequence) for sequence in sequences])
    total, longest = int(lengths.sum()), int(lengths.max())
    shape = (1, max(total, length)) if packing else (len(sequences), max(longest, length))
    starts = lengths.cumsum() - lengths if packing else np.arange(len(sequences)) * shape[1]
    if packing:
        sizes = np.concatenate([lengths, padding_lengths(total, length, longest)])[None]
    else:
        sizes = np.full((shape[0], 1), shape[1])
    documents = _documents(sizes)

    ids = np.full(shape[0] * shape[1], pad_id, dtype=np.int64)
    for start, sequence in zip(starts, sequences, strict=True):
        ids[start : start + len(sequence)] = sequence.ids
    model_inputs = {
        "input_ids": torch.from_numpy(ids).view(shape),
        "position_ids": torch.from_numpy(np.arange(shape[1], dtype=np.int64) - documents.starts.numpy()),
    }
    if not packing:
        model_inputs["attention_mask"] = torch.from_numpy((np.arange(shape[1]) < lengths[:, None]).astype(np.int64))

    flat = np.concatenate([start + np.flatnonzero(s.trained[1:]) for start, s in zip(starts, sequences, strict=True)])
    return with_targets(rows, model_inputs, documents, flat, ids[flat + 1], target_count, total)


def padding_lengths(total: int, length: int, longest: int) -> NDArray[np.int64]:
    """A packed row's padding forms documents of its own, none longer than a real one: learned positions have an end."""
    return np.diff([*range(total, length, longest), max(total, length)]).astype(np.int64)


def with_targets(
    rows: Sequence[Row], model_inputs: dict[str, Tensor], documents: Documents,
    predictors: NDArray[np.int64], targets: NDArray[np.integer], target_count: int, token_count: int,
) -> Batch:  # fmt: skip
    """The batch, once its tokens are laid out. The targets are padded up to `target_count`."""
    side_counts = [count for row in rows for count in row.side_target_counts]
    owners = np.repeat(np.arange(len(side_counts)), side_counts)
    padding = (0, max(0, target_count - len(targets)))
    return Batch(
        model_inputs=model_inputs,
        documents=documents,
        predictors=torch.from_numpy(np.pad(predictors, padding)),
        targets=torch.from_numpy(np.pad(targets.astype(np.int64), padding, constant_values=IGNORED)),
        owners=torch.from_numpy(np.pad(owners, padding)),
        side_count=len(side_counts),
        token_count=token_count,
        target_count=len(targets),
    )


def _documents(sizes: NDArray[np.int64]) -> Documents:
    """From the lengths [B, documents] of the documents that fill each row."""
    ends = sizes.cumsum(1)

    def for_each_token(values: NDArray[np.int64]) -> Tensor:
        return torch.from_numpy(np.repeat(values, sizes.flatten()).reshape(len(sizes), -1).astype(np.int32))

    seq_idx, starts = for_each_token(np.indices(sizes.shape)[1]), for_each_token(ends - sizes)
    return Documents(seq_idx, starts, for_each_token(ends), longest=int(sizes.max()))
