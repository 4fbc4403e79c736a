"""The run folder. Only `checkpoint` imports torch.

folder      what it holds (samples, held_out, checkpoint), each written whole or not at all (atomic)
claim       who may write to it, and which of its files areno may replace
origin      the weights that a run started from
best        which evaluation is the best
"""
