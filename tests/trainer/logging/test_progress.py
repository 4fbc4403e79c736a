"""What `areno.train` shows in a terminal, in a notebook and in a pipe."""

import builtins
import logging
import re
from types import SimpleNamespace

import pytest

import areno
from areno.trainer.logging.progress import Progress
from tests import tiny


@pytest.fixture(autouse=True)
def _without_logging_set_up(monkeypatch):
    monkeypatch.setattr(logging.getLogger("areno"), "propagate", False)  # to pytest's own handlers
    monkeypatch.setattr(logging.getLogger("areno"), "hasHandlers", lambda: False)


def test_a_pipe_gets_lines(tmp_path, capsys):
    run = areno.train(tiny.recipe(tmp_path))
    out, err = capsys.readouterr()
    assert f"step 4/4  loss {tiny.metrics(run)[-1]:.4f}" in err
    assert f"step 4: eval_loss {tiny.metrics(run, 'eval_loss')[-1]:.4f}" in err
    assert (out, logging.getLogger("areno").level) == ("", logging.NOTSET)


def test_a_terminal_gets_a_bar_and_standard_output_stays_the_users(tmp_path, capsys, monkeypatch):
    for name, value in {"TTY_COMPATIBLE": "1", "FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "120"}.items():
        monkeypatch.setenv(name, value)
    run = areno.train(tiny.recipe(tmp_path), callbacks=[lambda record: print(record["step"])])
    out, err = capsys.readouterr()
    assert re.search(rf"trained +━+ 4/4 loss {tiny.metrics(run)[-1]:.4f}", re.sub(r"\x1b\[[\d;?]*\w", "", err))
    assert out.split() == ["0", "1", "2", "3", "4", "4"]


def test_a_notebook_gets_one_output_that_is_updated(tmp_path, monkeypatch):
    display, shown = pytest.importorskip("IPython.display"), []

    def first_shown(content, raw, display_id):
        shown.append([content])
        return SimpleNamespace(update=lambda content, raw: shown[-1].append(content))

    monkeypatch.setattr(display, "display", first_shown)
    monkeypatch.setattr(builtins, "get_ipython", type("ZMQInteractiveShell", (), {}), raising=False)
    run = areno.train(tiny.recipe(tmp_path))
    (updates,) = shown
    assert updates[1]["text/plain"].startswith("evaluating 0/4")
    assert updates[-1]["text/plain"].startswith(f"trained 4/4  loss {tiny.metrics(run)[-1]:.4f}")
    assert '<progress value="4" max="4">' in updates[-1]["text/html"]


def test_the_time_left_holds_when_two_steps_are_heard_at_once():
    progress = Progress(0, 12)
    for step in (1, 2):
        progress.hear({"step": step, "lr": 0.1, "loss": 1.0, "tokens": 600, "tokens_per_second": 10})
    assert progress.status.endswith("0:10:00 left")
