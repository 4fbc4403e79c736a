import json
import re

import pytest

from areno.data import samples
from areno.errors import InputError
from areno.recipe import load_recipe
from tests.data.styles import chat

SYSTEM = [{"role": "system", "content": "S"}]
CALL = {"type": "function", "function": {"name": "f", "arguments": {"x": 1}}}


@pytest.fixture
def read(tmp_path):
    def read(*rows, method="sft", **data):
        (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        recipe = {"model": "any", "method": method, "data": {"train": tmp_path / "rows.jsonl", **data}}
        return list(
            samples(load_recipe(recipe | {"grpo": {"rewards": "exact_match"}} if method == "grpo" else recipe), "train")
        )

    return read


@pytest.mark.parametrize(
    ("row", "messages"),
    [
        ({"messages": chat("Q", "A"), "prompt": "Q"}, chat("Q", "A")),
        (chat("Q", "A"), chat("Q", "A")),
        ({"Messages": json.dumps(chat("Q", "A"))}, chat("Q", "A")),
        ({"messages": repr(chat("Q", "A"))}, chat("Q", "A")),
        ({"messages": [{"Role": " USER", "Content": 1}, {"role": "Assistant", "content": 2}]}, chat("1", "2")),
        ({"messages": chat([{"type": "text", "text": "Q"}, {"type": "text", "text": "?"}])}, chat("Q?")),
        (
            {"system": "S", "conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]},
            SYSTEM + chat("Q", "A"),
        ),
        ({"instruction": "Q", "input": "I", "output": "A", "text": "all of it"}, chat("Q\n\nI", "A")),
        ({"instruction": "Q", "input": "", "output": "A", "history": [["a", "b"]]}, chat("a", "b", "Q", "A")),
        ({"input": "Q", "output": "A"}, chat("Q", "A")),
        ({"prompt": "Q", "completion": " A"}, chat("Q", " A")),
        ({"prompt": chat("Q"), "completion": chat("", "A")[1:]}, chat("Q", "A")),
        ({"System Prompt": "S", "Question": "Q", "Answer": True}, SYSTEM + chat("Q", "true")),
        ({"question": "Q", "answer": {"role": "chef", "name": "Zoë"}}, chat("Q", '{"role": "chef", "name": "Zoë"}')),
        ({"question": "Q", "answer": '{"a":1}'}, chat("Q", '{"a":1}')),
        ({"question": "Q", "answer": '{"a":1, "a":2}'}, chat("Q", '{"a":1, "a":2}')),
        ({"question": "Q", "answer": json.dumps(chat("a", "b"))}, chat("Q", json.dumps(chat("a", "b")))),
        ({"prompt": json.dumps(chat("Q")), "response": chat("Q", "A")}, chat("Q", "A")),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, chat("Q", "A")),
    ],
)
def test_each_layout_gives_the_conversation(read, row, messages):
    assert read([row])[0].messages == messages


def test_both_spellings_of_tool_use_give_one_form(read):
    definition = {"name": "f", "parameters": {}}
    openai = {
        "messages": [
            {"role": "user", "content": "Q"},
            {
                "role": "assistant",
                "content": "Wait",
                "tool_calls": [{"function": {"name": "f", "arguments": '{"x": 1}'}}],
            },
            {"role": "tool", "content": "R"},
        ],
        "tools": [{"type": "function", "function": definition}],
    }
    turns = [("human", "Q"), ("gpt", "Wait"), ("function_call", json.dumps(CALL["function"])), ("observation", "R")]
    sharegpt = {
        "conversations": [{"from": who, "value": text} for who, text in turns],
        "tools": json.dumps([definition]),
    }
    expected = [*chat("Q"), {"role": "assistant", "content": "Wait", "tool_calls": [CALL]}, openai["messages"][2]]
    for sample in read(openai, sharegpt):
        assert (sample.messages, sample.tools) == (expected, openai["tools"])


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": chat("a", "b", "Q"), "chosen": "A", "rejected": "B"},
        {"prompt": chat("a", "b", "Q"), "chosen": chat("", "A")[1:], "rejected": chat("", "B")[1]},
        {"chosen": chat("a", "b", "Q", "A"), "rejected": chat("a", "b", "Q", "B")},
        {"prompt": "a", "chosen": chat("a", "b", "Q", "A"), "rejected": chat("a", "b", "Q", "B")},
        {"conversations": chat("a", "b", "Q"), "chosen": {"from": "gpt", "value": "A"}, "rejected": "B"},
        {
            "chosen": "\n\nHuman: a\n\nAssistant: b\n\nHuman: Q\n\nAssistant: A",
            "rejected": "\n\nHuman: a\n\nAssistant: b\n\nHuman: Q\n\nAssistant: B",
        },
    ],
)
def test_each_preference_layout_gives_both_conversations(read, row):
    [sample] = read(row, method="dpo")
    assert (sample.messages, sample.rejected, sample.context) == (chat("a", "b", "Q", "A"), chat("a", "b", "Q", "B"), 3)


@pytest.mark.parametrize(
    ("row", "answer"),
    [
        ({"problem": "Q", "solution": "long", "Answer": 4}, 4),
        ({"messages": chat("Q", "4")}, "4"),
        ({"prompt": "Q", "completion": "4"}, "4"),
        ({"prompt": chat("Q")}, None),
    ],
)
def test_grpo_gets_the_prompt_and_the_answer_apart(read, row, answer):
    [sample] = read(row, method="grpo")
    assert (sample.prompt, sample.fields.get("answer")) == (chat("Q"), answer)


@pytest.mark.parametrize(
    ("row", "tokens"),
    [
        ({"input_ids": [5, 6, 7]}, ([5, 6, 7], [True, True, True])),
        ({"input_ids": [5, 6, 7], "labels": [-100, 6, -100]}, ([5, 6, 7], [False, True, False])),
        ({"input_ids": [0, 6, 7], "attention_mask": [0, 1, 1], "completion_mask": [0, 0, 1]}, ([6, 7], [False, True])),
    ],
)
def test_ready_tokens_keep_their_mask_and_lose_their_padding(read, row, tokens):
    assert read(row)[0].tokens == tokens


def test_the_suggested_columns_line_makes_an_unknown_layout_readable(read):
    row = {"id": 1, "Die Frage": "Q", "Antwort": "A"}
    with pytest.raises(InputError, match="has the columns 'id', 'Die Frage', 'Antwort'") as error:
        read(row)
    line = str(error.value).splitlines()[-1]
    assert line == "  columns: {prompt: 'Die Frage', response: Antwort}"
    columns = load_recipe({"model": "any", "data": "any"}, ["data." + line.strip().replace(": ", "=", 1)]).data.columns
    assert read(row, columns=columns)[0].messages == chat("Q", "A")


def test_named_columns_win_over_known_ones(read):
    row = {"messages": chat("a", "b"), "text": "Q", "label": "A"}
    assert read(row, columns={"prompt": "TEXT", "response": "label"})[0].messages == chat("Q", "A")
    assert read(row, columns={"text": "text"})[0].text == "Q"


@pytest.mark.parametrize(
    ("row", "settings", "message"),
    [
        ({"problem": "Q", "solution": "S", "answer": "A"}, {}, "'solution' and 'answer' could each be the response"),
        ({"text": "Q", "answer": "A"}, {}, "columns: {prompt: text, response: answer}"),
        ({"prompt": "Q", "response": "A"}, {"method": "dpo"}, "no layout for dpo"),
        ({"prompt": "Q", "response": "A"}, {"columns": {"response": "gold"}}, "the row's columns are 'prompt', "),
        ({"prompt": "Q", "response": "A"}, {"columns": {"system": "sys"}}, "no row has such a column"),
        ({"role": "user", "content": "Q"}, {}, "this row is a single message"),
        ({"messages": chat(*"a" * 5001)}, {}, "5,001 messages are more than the limit"),
        ({"messages": "Hello"}, {}, "'messages': expected a list"),
        ({"messages": [{"role": "asistant", "content": "A"}]}, {}, "message 1: the role 'asistant' is not known"),
        ({"messages": [{"role": "user", "contnet": "A"}]}, {}, "it has no `content`, only 'role', 'contnet'"),
        ({"messages": chat([{"type": "video"}])}, {}, "a part of type 'video'"),
        ({"messages": [{"role": "assistant", "content": "A", "weight": 0.5}]}, {}, "its weight is 0.5"),
        ({"messages": [{"from": "function_call", "value": "f(1)"}]}, {}, "a tool call must be like"),
        ({"chosen": chat("a", "A"), "rejected": chat("b", "B")}, {"method": "dpo"}, "must be the same conversation"),
        ({"input_ids": [5, 6], "labels": [6, -100]}, {}, "not shifted"),
        ({"input_ids": [5, 6], "labels": [6]}, {}, "labels has 1 entries, but input_ids has 2"),
    ],
)
def test_an_unclear_row_is_refused_with_the_cause(read, row, settings, message):
    with pytest.raises(InputError, match=r"(?s)rows.jsonl.*" + re.escape(message)):
        read(row, **settings)
