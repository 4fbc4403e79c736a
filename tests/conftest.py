"""Kernels run on the GPU where there is one, and under Triton's interpreter elsewhere."""

import atexit
import gc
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

gc.set_threshold(50_000)  # each full collection walks the million objects that torch and transformers are made of

settings.register_profile("areno", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("areno")

FOLDER_MARKERS = {"ops": "newest_triton"} | dict.fromkeys(["models", "export", "images"], "newest_transformers")
"""CI runs the marked tests a second time, on the newest releases. A single test joins by its marker."""


def pytest_itemcollected(item):
    backend = item.callspec.params.get("backend") if hasattr(item, "callspec") else None
    marker = FOLDER_MARKERS.get(item.path.relative_to(Path(__file__).parent).parts[0])
    if backend == "triton":
        item.add_marker("newest_triton")
    elif marker and (marker, backend) != ("newest_triton", "torch"):
        item.add_marker(marker)


def pytest_collection_finish():
    gc.freeze()
    atexit.register(gc.unfreeze)  # or Triton's bindings report leaks


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _interpreter(monkeypatch):
    if os.environ.get("TRITON_INTERPRET") == "1" and find_spec("triton"):
        from tests.ops import bounds, shortcuts

        bounds.enforce(monkeypatch)
        shortcuts.take(monkeypatch)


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
