"""Kernels run on the GPU where there is one, and under Triton's interpreter elsewhere."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from hypothesis import settings

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

sys.modules.setdefault("mamba_ssm", None)  # the truth to test against is transformers' own PyTorch code

settings.register_profile("areno", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("areno")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _within_bounds(monkeypatch):
    if os.environ.get("TRITON_INTERPRET") == "1" and find_spec("triton"):
        from tests.ops import bounds

        bounds.enforce(monkeypatch)


@pytest.fixture
def device():
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(params=["torch", "triton"])
def backend(request, monkeypatch):
    """Runs the test once on each path."""
    monkeypatch.setenv("ARENO_BACKEND", request.param)
    return request.param


@pytest.fixture(scope="session")
def real_data():
    """The folder of public data sets, which are not part of the project."""
    folder = Path(os.environ.get("ARENO_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("set ARENO_TEST_DATA to the folder of public data sets")
    return folder


@pytest.fixture(autouse=True, scope="session")
def _private_token_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as environment:
        environment.setenv("ARENO_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield
