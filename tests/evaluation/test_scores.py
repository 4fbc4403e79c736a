"""`areno eval` on tool data, with a tiny model that has learnt two conversations by heart."""

import json

import pytest

import areno
from tests import tiny
from tests.cli.shell import areno as shell
from tests.rl.test_tool_calls import FRAME, SYNTAXES


def conversation(question, name, arguments):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    turns = [("user", question), ("assistant", ""), ("tool", "ok"), ("assistant", "done")]
    messages = [{"role": role, "content": text} for role, text in turns]
    messages[1]["tool_calls"] = [call]
    return {"messages": messages}


def test_each_call_is_generated_and_scored_by_name_and_arguments(tmp_path):
    tiny.model_folder(tmp_path / "model", chat_template=FRAME.replace("CALL", SYNTAXES["python"]))
    learnt = [conversation("red", "f", {"x": 1}), conversation("blue", "g", {"y": "a"})]
    tiny.write_jsonl(tmp_path / "train.jsonl", learnt)
    others = [conversation("red", "f", {"x": 2}), conversation("blue", "h", {"y": "a"})]
    tiny.write_jsonl(tmp_path / "eval.jsonl", learnt + others)
    run = areno.train(tiny.recipe(tmp_path, lora=False, train={"steps": 80, "best": False}))

    card = json.loads(shell("eval", run, "--json").out)
    assert (card["rows"], card["tool_calls"]) == (4, 4)
    expected = {"tool_name": 3 / 4, "tool_call": 2 / 4, "exact_match": 1}
    assert {key: card["tuned"][key] for key in expected} == pytest.approx(expected)
    assert card["base"]["tool_name"] == 0


def test_calls_that_cannot_be_read_are_not_passed_over_in_silence(tmp_path):
    template = FRAME.replace("CALL", "{{ call.arguments.items() | list }} for {{ call.name }}")
    model = tiny.model_folder(tmp_path / "model", chat_template=template)
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", [conversation("red", "f", {"x": 1})])
    status, _, err = shell("eval", model, "--data", data, "--max-new-tokens", 1)
    assert status == 0 and "are not scored" in err
