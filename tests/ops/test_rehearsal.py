from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl
from torch.overrides import TorchFunctionMode

from areno.ops.launch import Relaunched
from areno.ops.rehearsal import rehearsed


@Relaunched
@triton.jit
def increment(x: tl.tensor, SIZE: tl.constexpr):
    x += tl.arange(0, SIZE)
    tl.store(x, tl.load(x) + 1)


@pytest.fixture
def devices():
    return []


@pytest.fixture
def count_up(devices):
    @rehearsed(lambda ctx, x: len(x))
    def function(ctx, x):
        devices.append(x.device.type)
        ctx.calls += 1
        increment[(1,)](x, len(x))
        return x.mul_(2)

    return function


def test_a_kind_is_rehearsed_once_and_leaves_no_trace(device, devices, count_up):
    ctx = SimpleNamespace(calls=0)
    for size in 4, 4, 8:
        assert count_up(ctx, torch.zeros(size, device=device)).tolist() == [2] * size
    assert devices == ["meta", device.type, device.type, "meta", device.type]
    assert ctx.calls == 3


def test_the_pass_runs_where_no_thread_can_start(device, count_up, monkeypatch):
    def refuse(*arguments):
        raise RuntimeError("cannot schedule new futures after interpreter shutdown")

    monkeypatch.setattr(ThreadPoolExecutor, "submit", refuse)
    assert count_up(SimpleNamespace(calls=0), torch.zeros(16, device=device)).tolist() == [2] * 16


def test_the_callers_modes_do_not_reach_the_rehearsal(device, devices, count_up):
    x, watched = torch.zeros(32, device=device), []

    class Watch(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.Tensor.mul_:
                watched.append(args[0].device.type)
            return function(*args, **kwargs or {})

    with ThreadPoolExecutor() as pool, triton.AsyncCompileMode(pool), Watch():
        count_up(SimpleNamespace(calls=0), x)
    assert x.tolist() == [2] * 32
    assert (devices, watched) == (["meta", device.type], [device.type])


def test_a_kernels_own_error_reaches_the_caller(device, count_up):
    with pytest.raises(triton.TritonError, match="power of 2"):
        count_up(SimpleNamespace(calls=0), torch.zeros(3, device=device))
    assert count_up(SimpleNamespace(calls=0), torch.zeros(2, device=device)).tolist() == [2, 2]
