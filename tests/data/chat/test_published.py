"""The rule, on the templates of real models as TRL ships them: plain `apply_chat_template` on the saved tokenizer
gives the ids before each trained answer, and the answer ends at its first token that stops generation."""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from areno.data import as_trained, prepare
from areno.recipe import load_recipe
from tests import tiny
from tests.data import styles
from tests.data.styles import TOOLS, answer, calling, prompt_ids, question, result, trained_spans

TRL = find_spec("trl")
PATHS = sorted(Path(TRL.origin).with_name("chat_templates").glob("*.jinja")) if TRL else []
SYSTEM = {"role": "system", "content": "Q0"}

# A1 and so on are what the assistant says, and R1 its reasoning. Q1 and so on must never be trained.
ROWS = [
    {"messages": [question("Q1"), answer("A1")]},
    {"messages": [question("Q1"), answer("\n\n  A1")]},
    {"messages": [SYSTEM, question("Q1"), answer("A1"), question("Q2"), answer("A2"), question("Q3")]},
    {
        "messages": [
            question("Q1"),
            answer("A1", "R1"),
            question("Q2"),
            answer("A2"),
            question("Q3"),
            answer("A3", "R3"),
        ]
    },
    {"messages": [question("Q1"), answer("<think>R1</think>A1")]},
    {"messages": [question("Q1"), answer("A1")], "chat_template_kwargs": {"enable_thinking": True}},
    {"messages": [question("Q1"), answer("A1")], "chat_template_kwargs": {"reasoning_effort": "low"}},
    {"messages": [SYSTEM, question("Q1"), calling("A1"), result("Q2"), answer("A2")], "tools": TOOLS},
    {
        "messages": [
            *(question("Q1"), calling("A1", "R1"), result("Q2"), calling("A2", "R2"), result("Q3"), answer("A3", "R3")),
            *(question("Q4"), calling("A4", "R4")),
        ],
        "tools": TOOLS,
    },
]
PAIR = {"prompt": [question("Q1"), answer("Q2"), question("Q3")], "chosen": "A1", "rejected": [answer("\nA2", "R2")]}


def tokenizer_for(path):
    tokenizer = styles.tokenizer(None)
    tokenizer.chat_template = path.read_text()
    tokenizer.add_tokens(re.findall(r"<[|｜][\w▁]+[|｜]?>|<\w+\|>|<\w+_of_\w+>", tokenizer.chat_template), True)
    return tokenizer


@pytest.mark.parametrize("path", PATHS, ids=lambda path: path.stem)
def test_each_answer_follows_the_saved_templates_prompt_and_stops(path, tmp_path):
    original = tokenizer_for(path)
    recipe = load_recipe({"model": "any", "data": {"train": str(tiny.write_jsonl(tmp_path / "rows.jsonl", ROWS))}})
    recipe.data.max_length = 10_000
    data = prepare(recipe, original, quiet=True)
    result = as_trained(original, recipe, data.summary)
    result.tokenizer.save_pretrained(tmp_path / "saved")
    saved = AutoTokenizer.from_pretrained(tmp_path / "saved")
    assert saved.chat_template.endswith(original.chat_template)

    for given, row in zip(ROWS, data.train, strict=True):
        messages = given["messages"]
        turns = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
        for at, (prompt, written) in zip(turns, trained_spans(row.sequences), strict=True):
            said = re.findall(r"[AR]\d", str(messages[at]))
            variables = {"enable_thinking": len(said) == 2} | given.get("chat_template_kwargs", {})
            assert prompt == prompt_ids(saved, messages[:at], given.get("tools"), **variables)
            text = saved.decode(written)
            assert re.findall(r"[QAR]\d", text) == sorted(said, reverse=True)
            assert [token in result.stop_ids for token in written] == [False] * (len(written) - 1) + [True]
            assert ("fetch" in saved.decode(prompt)) == ("tools" in given)
            whole = saved.decode(prompt).rpartition("Q")[2] + text
            assert whole.count("<think>") == whole.count("</think>") <= 1
            if "<|channel" in original.chat_template:
                assert "think>" not in whole

    # A conversation that needs nothing added is prompted as it was before.
    asked = [question("Q1"), answer("A1"), question("Q2")]
    if path.stem.startswith(("idefics", "llava", "smolvlm")):
        asked = [own | {"content": [{"type": "text", "text": own["content"]}]} for own in asked]
    assert prompt_ids(saved, asked) == prompt_ids(original, asked)


@pytest.mark.parametrize("path", [path for path in PATHS if "training" not in path.stem], ids=lambda path: path.stem)
def test_both_sides_of_a_pair_follow_the_same_prompt(path, tmp_path):
    tokenizer = tokenizer_for(path)
    recipe = load_recipe({"model": "any", "method": "dpo", "data": str(tiny.write_jsonl(tmp_path / "a.jsonl", [PAIR]))})
    data = prepare(recipe, tokenizer, quiet=True)
    expected = prompt_ids(as_trained(tokenizer, recipe, data.summary).tokenizer, PAIR["prompt"])
    [(chosen_prompt, chosen), (rejected_prompt, rejected)] = trained_spans(data.train[0].sequences)
    assert chosen_prompt == rejected_prompt == expected
    assert [re.findall(r"[QAR]\d", tokenizer.decode(ids)) for ids in (chosen, rejected)] == [["A1"], ["R2", "A2"]]
