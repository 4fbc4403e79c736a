"""Every registered plugin against stock transformers."""

import pytest
import torch

from areno.engine import conformance
from areno.engine.registry import plugins


@pytest.fixture(autouse=True)
def _true_float32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.mark.parametrize("check", conformance.CHECKS, ids=lambda check: check.__name__)
@pytest.mark.parametrize("model_type", sorted(plugins()))
def test_plugin(model_type, check):
    check(model_type)
