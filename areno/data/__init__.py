"""From files to token ids: read records, bring them to one conversation form, encode with a loss mask, pack.

Only `areno.data.batch` imports torch.
"""

from areno.data.packing import balance, micro_batches
from areno.data.rows import IGNORED, Row, TokenSequence

__all__ = ["IGNORED", "Row", "TokenSequence", "balance", "micro_batches"]
