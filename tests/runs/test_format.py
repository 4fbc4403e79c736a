"""What an earlier release stored opens in this one."""

import shutil
from pathlib import Path

import pytest
import torch

import areno
from tests.trainer.runs import finish, history, weights


@pytest.mark.newest_transformers
def test_a_stored_run_of_format_1_opens_and_resumes(tmp_path):
    """tests/runs/format-1 was written by areno 0.1.0, in /HERE. It is never to be written again."""
    folder = shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "stored")
    run = folder / "run"
    for file in (run / "run.json", run / "recipe.yaml"):
        file.write_text(file.read_text().replace("/HERE", str(folder)))
    stored, lines = weights(run), history(run)

    loaded = areno.load(run, device="cpu").state_dict()
    for name, weight in stored.items():
        assert torch.equal(loaded[name.replace(".weight", ".default.weight")], weight)

    shutil.rmtree(run / "final")
    assert "resuming after step 2" in finish("train", run / "recipe.yaml", "--resume")
    torch.testing.assert_close(weights(run), stored, rtol=1e-3, atol=1e-5)
    assert history(run) == [pytest.approx(line, rel=1e-4) for line in lines]
