"""What reaches the terminal: a cause in place of a traceback, and nothing that steers it."""

import json
import logging
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from areno.inference.chat import Chat
from areno.models import load
from tests import tiny
from tests.cli.shell import areno

CLEAR = "\x1b[2J"


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("r.yaml").write_text(json.dumps(tiny.recipe(tmp_path, train={"steps": 1})))


@pytest.mark.parametrize(
    "arguments",
    [
        ("check", "r.yaml", "data.train=column.jsonl"),
        ("train", "r.yaml", "data.train=column.jsonl"),
        ("check", "r.yaml", f"data.train=rows{CLEAR}.jsonl"),
        ("check", "r.yaml", f"data.train=missing{CLEAR}.jsonl"),
        ("check", "r.yaml", f"train.key{CLEAR}=1"),
        ("init", "model", "column.jsonl", "--to", f"a{CLEAR}.yaml"),
    ],
)
def test_an_escape_character_in_a_name_is_spelt_out(arguments):
    tiny.write_jsonl("column.jsonl", [{"text": "red", f"note{CLEAR}": ""}])
    tiny.write_jsonl(f"rows{CLEAR}.jsonl", [{"text": f"red{CLEAR}"}])
    _, out, err = areno(*arguments)
    assert ("\x1b" in out + err, r"\x1b[2" in out + err) == (False, True)


def test_an_escape_character_in_an_answer_is_spelt_out(monkeypatch):
    monkeypatch.setattr(Chat, "reply", lambda self, text, show, seed: show(f"a{CLEAR}\tb") or True)
    assert areno("chat", "model", "--prompt", "red").out == "a\\x1b[2J\tb\n"


@pytest.mark.parametrize("command", ["check", "train"])
@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["train.epochs=1e30"], "train.epochs: is too large; the most is 1,000,000,000"),
        ([f"lora.rank={10**30}"], "lora.rank: is too large"),
        (["data.train.0.weight=1e30"], "makes over a billion rows"),
        (["model.config={hidden_size: 64}"], "the shape [320, 64], but in"),
        (["model.config={hidden_size: wide}"], "hidden_size"),
        (["model.config={hidden_act: nope}"], "no llama model can be built with these values: KeyError('nope')"),
        (["model.config={attention_dropout: 7}"], "attention_dropout: expected a probability"),
        (["model.init=random", "model.config={num_key_value_heads: 3}"], "3, must divide num_attention_heads, 2"),
    ],
)
def test_a_value_that_cannot_work_is_refused_with_its_cause(command, overrides, cause):
    status, _, err = areno(command, "r.yaml", *overrides)
    assert (status, cause in err) == (2, True), err


def test_the_least_share_of_an_epoch_is_one_step():
    assert areno("train", "r.yaml", "train.epochs=1e-30").status == 0
    assert len(tiny.metrics("run")) == 1


def test_a_gated_models_error_keeps_the_advice_to_log_in(monkeypatch):
    def refuse(*_, **__):
        raise OSError("You are trying to access a gated repo.\nMake sure to have access to it.\n\nPlease log in.")

    monkeypatch.setattr(AutoTokenizer, "from_pretrained", refuse)
    assert "Please log in." in areno("check", "r.yaml").err


def test_bitsandbytes_is_not_heard_in_a_run_without_it(monkeypatch, caplog):
    add_lora, its_log = load.add_lora, logging.getLogger("bitsandbytes.backends")
    monkeypatch.setattr(load, "add_lora", lambda *a, **b: its_log.warning("during") or add_lora(*a, **b))
    assert areno("check", "r.yaml").status == 0
    its_log.warning("after")
    assert [record.message for record in caplog.records if record.name == its_log.name] == ["after"]
