"""What every training process would load for itself. The server that they are forked from imports this last."""

import gc
from importlib import import_module

from areno.engine.registry import plugins
from tests import tiny

for name in ("areno.api", "areno.trainer.run", "chardet", "numpy.ma", "peft.tuners.lora.bnb", "xopen"):
    import_module(name)
plugins()
tiny.model()
gc.freeze()  # or a process's first full collection writes to every object, and so copies all of the server's memory
