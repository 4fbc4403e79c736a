import itertools

import pytest
import torch
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature
from triton.tools.tensor_descriptor import TensorDescriptor

from areno.ops import launch, rms_norm
from areno.ops.launch import Relaunched


def source(X: tl.tensor, PARTS: tl.tuple, size: int, FIRST: tl.constexpr, SECOND: tl.constexpr) -> None:
    pass


class Recording:
    """A kernel that launches nothing. It notes the binary that each launch would run, by Triton's own rule."""

    def __init__(self):
        kernel = JITFunction(source)
        backend = make_backend(GPUTarget("cuda", 90, 32))
        self.bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        self.fn, self.arg_names, self.launches, self.lookups = source, kernel.arg_names, [], 0

    def __getitem__(self, grid):
        def look_up(*arguments, **options):
            self.lookups += 1
            bound, *binary = self.bind(*arguments, **options)
            compiled = Compiled(self.launches, binary)
            compiled[(*grid, 1, 1)[:3]](*bound.values())
            return compiled

        return look_up


class Compiled:
    def __init__(self, launches, binary):
        self.launches, self.binary = launches, binary

    def __getitem__(self, grid):
        return lambda *arguments: self.launches.append((self.binary, grid, address_of(arguments)))


def address_of(value):
    if isinstance(value, tuple):
        return tuple(map(address_of, value))
    return value.data_ptr() if isinstance(value, torch.Tensor) else id(value) if hasattr(value, "base") else value


def test_a_relaunch_is_the_launch_that_triton_would_make():
    x = torch.zeros(64, 64)
    firsts = [None, x, x[1:], x[0, 1:], x.half(), *(TensorDescriptor.from_tensor(x, [n, 16]) for n in (16, 32))]
    parts = [(x,), (x, x), (x, x[0, 1:]), (1, 16), (16, 1)]
    options = [{"FIRST": 1, "SECOND": 2}, {"SECOND": 1, "FIRST": 2}, {"FIRST": 1, "SECOND": 2, "num_warps": 8}]
    calls = list(itertools.product([(2,), (2, 3)], firsts, parts, [1, 16, 17, 2**31], options))
    plain, recording = Recording(), Recording()
    relaunched = Relaunched(recording)
    for grid, *arguments, named in calls * 2:
        plain[grid](*arguments, **launch.OPTIONS, **named)
        relaunched[grid](*arguments, **named)
    assert recording.launches == plain.launches
    assert recording.lookups < len(calls)


def test_ever_new_token_counts_take_bounded_memory(monkeypatch):
    monkeypatch.setattr(launch, "MOST_KEYS", 4)
    relaunched = Relaunched(Recording())
    for size in range(50):
        relaunched[(1,)](None, (), size, 1, 2)
    assert len(relaunched._known) <= 4


@pytest.mark.gpu
def test_an_unaligned_tensor_after_an_aligned_one():
    values, weight = torch.randn(8 * 64 + 1, device="cuda"), torch.randn(64, device="cuda")
    for x in [values[:-1].view(8, 64), values[1:].view(8, 64)] * 2:
        torch.testing.assert_close(rms_norm(x, weight, 1e-6), torch.rms_norm(x, [64], weight, 1e-6))
