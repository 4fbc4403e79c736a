"""What an earlier release stored opens in this one."""

import shutil
from pathlib import Path

import pytest
import torch

import areno
from tests.trainer.runs import finish, history, weights


def stored_run(tmp_path):
    """tests/runs/format-1 was written by areno 0.1.0, in /HERE. It is never to be written again."""
    folder = shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "stored")
    run = folder / "run"
    for file in (run / "run.json", run / "recipe.yaml"):
        file.write_text(file.read_text().replace("/HERE", str(folder)))
    return run


@pytest.mark.newest_transformers
def test_a_stored_run_of_format_1_opens_and_resumes(tmp_path):
    run = stored_run(tmp_path)
    stored, lines = weights(run), history(run)

    loaded = areno.load(run, device="cpu").state_dict()
    for name, weight in stored.items():
        assert torch.equal(loaded[name.replace(".weight", ".default.weight")], weight)

    shutil.rmtree(run / "final")
    assert "resuming after step 2" in finish("train", run / "recipe.yaml", "--resume")
    torch.testing.assert_close(weights(run), stored, rtol=1e-3, atol=1e-5)
    lines = [
        line | {"computed_tokens": line["tokens"]} if line["step"] > 2 and "lr" in line else line for line in lines
    ]
    assert history(run) == [pytest.approx(line, rel=1e-4) for line in lines]


def test_a_stored_run_goes_on_where_its_rows_now_get_corrected_tokens(tmp_path, caplog):
    """Under this template, the prompt ends in a block that a rendered answer lacks."""
    run = stored_run(tmp_path)
    shutil.rmtree(run / "final")
    [rows], [template] = run.parent.glob("train.jsonl"), run.parent.glob("*/chat_template.jinja")
    lines = rows.read_text().splitlines(keepends=True)

    def assert_refused(lines):
        rows.write_text("".join(lines))
        with pytest.raises(areno.InputError, match="the data or the tokenizer has changed"):
            areno.train(run / "recipe.yaml", resume=True)

    assert_refused(lines[::-1])
    template.write_text(template.read_text() + "{{ '<think></think>' if add_generation_prompt }}")
    assert_refused(lines[1:])
    rows.write_text("".join(lines))
    areno.train(run / "recipe.yaml", resume=True)
    assert "given other tokens than in areno 0.1.0" in caplog.text
    assert "has already finished" in finish("train", run / "recipe.yaml", "--resume")
