"""The run folder: its format, atomic writes and checkpoints. Only `checkpoint` imports torch."""
