"""Which path an op takes on which card, and on a machine that cannot build Triton's launchers."""

import sys
from types import SimpleNamespace

import pytest
import torch

from areno.ops import backend, card

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux")


@pytest.fixture
def tensor_on(monkeypatch):
    """Stands in for a tensor on a GPU of the given capability."""

    def make(major, minor, hip=None):
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(major=major, minor=minor))
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
        monkeypatch.setattr(torch.version, "hip", hip)
        return SimpleNamespace(is_cuda=True, is_meta=False, device=torch.device("cuda", 0), dtype=torch.float16)

    monkeypatch.delenv("ARENO_BACKEND", raising=False)
    backend._can_launch.cache_clear()
    yield make
    backend._can_launch.cache_clear()


@pytest.mark.parametrize(
    ("gpu", "kernels", "products", "large"),
    [
        pytest.param((6, 0), False, False, False, id="P100"),
        pytest.param((7, 5), True, False, False, id="T4"),
        pytest.param((8, 0), True, True, False, id="A100"),
        pytest.param((8, 9), True, True, False, id="RTX 4090"),
        pytest.param((9, 0), True, True, True, id="H100"),
        pytest.param((12, 0), True, True, False, id="RTX 5090"),
        pytest.param((9, 4, "7.0"), True, False, False, id="MI300, which is no Hopper"),
    ],
)
def test_the_card_decides(tensor_on, monkeypatch, gpu, kernels, products, large):
    monkeypatch.setattr(backend, "compiler_fault", lambda: None)
    x = tensor_on(*gpu)
    assert backend.use_triton(x) == kernels
    assert (backend.use_triton_products(x), backend.has_large_shared_memory(x)) == (products, large)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    assert backend.has_large_shared_memory(torch.empty(0, device="meta")) == large  # as in a rehearsal


def test_without_a_c_compiler_a_gpu_takes_pytorch_and_says_so_once(tensor_on, monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    x = tensor_on(9, 0)
    assert (backend.use_triton(x), backend.use_triton_products(x)) == (False, False)
    assert caplog.text.count("there is no C compiler") == 1
    monkeypatch.setenv("ARENO_BACKEND", "triton")
    assert backend.use_triton(x)


def test_the_compiler_is_really_tried(monkeypatch, tmp_path):
    if fault := card.compiler_fault():
        pytest.skip(fault)
    monkeypatch.setattr(card.sysconfig, "get_path", lambda *_: str(tmp_path))
    (tmp_path / "Python.h").write_text("#error these headers are broken\n")
    assert "these headers are broken" in card.compiler_fault()
    monkeypatch.setenv("CC", str(tmp_path / "cc"))
    assert "does not run: No such file" in card.compiler_fault()


@pytest.mark.gpu
def test_this_machine_runs_the_kernels():
    assert backend.obstacle(torch.device("cuda")) is None
