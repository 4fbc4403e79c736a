"""Under the interpreter, a kernel fails if it loads or stores outside the tensors that it was given.

A stray load usually changes no result, so tests of values alone would not see it.
"""

import weakref

import numpy as np
import torch
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder
from triton.tools.tensor_descriptor import TensorDescriptor

from areno.ops.decoding.cache import Buffer


def span(x):
    """The addresses of the first and the last element."""
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.data_ptr(), x.data_ptr() + last * x.element_size()


def enforce(monkeypatch):
    spans, buffers = [], weakref.WeakSet()

    def allocate(buffer, *args, original=Buffer.allocate):
        """A kernel that is given a buffer's address is given its tensor."""
        buffers.add(buffer)
        original(buffer, *args)

    def launch(executor, *args, original=GridExecutor.__call__, **kwargs):
        given = [x.base if isinstance(x, TensorDescriptor) else x for x in tree_leaves((args, kwargs))]
        given += [buffer.tensor for buffer in buffers if any(x is buffer.address for x in given)]
        spans[:] = [span(x) for x in given if isinstance(x, torch.Tensor) and x.numel()]
        return original(executor, *args, **kwargs)

    def check(action, pointers, mask):
        touched = pointers.data[np.asarray(mask.data, dtype=bool)]
        if touched.size:
            low, high = int(touched.min()), int(touched.max())
            assert any(first <= low and high <= last for first, last in spans), f"a {action} is out of bounds"

    def load(builder, pointers, mask, *rest, original=InterpreterBuilder.create_masked_load, **named):
        check("load", pointers, mask)
        return original(builder, pointers, mask, *rest, **named)

    def store(builder, pointers, value, mask, *rest, original=InterpreterBuilder.create_masked_store):
        check("store", pointers, mask)
        return original(builder, pointers, value, mask, *rest)

    monkeypatch.setattr(Buffer, "allocate", allocate)
    monkeypatch.setattr(GridExecutor, "__call__", launch)
    monkeypatch.setattr(InterpreterBuilder, "create_masked_load", load)
    monkeypatch.setattr(InterpreterBuilder, "create_masked_store", store)
