"""Where the documents of packed rows begin and end."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from areno.ops.branches import Branches, Tiles
from areno.ops.picks import Picks


class Reads(NamedTuple):
    """The tokens whose last hidden states the loss reads. The last layer need not finish the others."""

    last_layer: nn.Module
    picked: Picks
    """From a packed row to the tokens that are read, each once."""
    restored: Picks
    """And back."""


class Documents(NamedTuple):
    """Each tensor is int32 [batch, length]. None needs the host, and their shapes do not depend on the borders."""

    seq_idx: Tensor
    """The number of each token's document within its row."""
    starts: Tensor
    """The index of the first token of each token's document."""
    ends: Tensor
    """One past the index of its last token."""
    longest: int | None = None
    """A length that no document exceeds, where the host knows one. Kernels then skip work that would be masked."""
    branches: Branches | None = None
    """Set where sequences share their prefixes. A document is then a tree, and `longest` bounds its sequences."""
    reads: Reads | None = None
    is_one_long: bool = False
    """Whether attention may go to `long_row`: the batch is one long document, and at most some padding after it."""

    @classmethod
    def from_positions(cls, position_ids: Tensor) -> "Documents":
        """A document starts wherever the position does not go up by one, which is transformers' rule."""
        return cls._from_changes(position_ids.diff(prepend=position_ids[:, :1] - 1) != 1)

    @classmethod
    def from_seq_idx(cls, seq_idx: Tensor) -> "Documents":
        """A document starts wherever the number changes."""
        return cls._from_changes(seq_idx.diff(prepend=seq_idx[:, :1]) != 0)

    @classmethod
    def _from_changes(cls, changes: Tensor) -> "Documents":
        seq_idx = changes.cumsum(-1, dtype=torch.int32).contiguous()
        starts = torch.searchsorted(seq_idx, seq_idx, out_int32=True)
        return cls(seq_idx, starts, torch.searchsorted(seq_idx, seq_idx, out_int32=True, right=True))


def tiles_of(documents: Documents | None) -> Tiles | None:
    """What a convolution or a scan has to go by, if the documents are trees."""
    return documents.branches.tiles if documents is not None and documents.branches else None
