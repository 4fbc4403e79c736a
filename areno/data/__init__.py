"""From files to token ids.

readers/      a file's rows, as records; rows in memory, as a file
sample        a record in any layout, in one form (layouts, messages)
images/       the images in its messages, as the model's processor sees them
encoder       its ids and loss mask, by the model's own template (chat/, control, pieces)
outcomes      the rows that a method trains on
cache, store  those rows on disk
preparation   the train and eval data sets (dataset, summary)
prompting     the template and the stop tokens that the result is saved with
prefixes      what a step's sequences have in common
packing       a step's rows in micro-batches
batch         those as tensors (shared_batch, with common prefixes once); only these two import torch
"""

from areno.data.dataset import Dataset
from areno.data.encoder import Encoder
from areno.data.packing import balance, micro_batches
from areno.data.preparation import Prepared, prepare
from areno.data.prompting import as_trained, only_corrected, thinking_mode
from areno.data.rows import IGNORED, Row, TokenSequence, prompt_and_answer
from areno.data.sample import Sample, samples
from areno.data.tokenizer import load_tokenizer

__all__ = [
    "IGNORED",
    "Dataset",
    "Encoder",
    "Prepared",
    "Row",
    "Sample",
    "TokenSequence",
    "as_trained",
    "balance",
    "load_tokenizer",
    "micro_batches",
    "only_corrected",
    "prepare",
    "prompt_and_answer",
    "samples",
    "thinking_mode",
]
