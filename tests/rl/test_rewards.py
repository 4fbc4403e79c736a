import json
import logging
import re
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from areno.errors import InputError
from areno.rl import answers
from areno.rl.functions import Step
from tests.rl.episodes import episode, rewards_of, row


@pytest.fixture
def custom(tmp_path):
    def load(source, **settings):
        (tmp_path / "mine.py").write_text(source)
        return rewards_of({"name": f"{tmp_path / 'mine.py'}:score", **settings})

    return load


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("She has <<2*3=6>>6 left.\n#### 1,250", 1250),
        ("It costs $1,250.50.", Fraction(2501, 2)),
        ("So the answer is 18.", 18),
        ("a loss of -$7", -7),
        ("x = −4", -4),
        ("pages 3-5", 5),
        ("(8)-2", 2),
        ("1,2,3", 3),
        ("12,3456", 3456),
        ("about .75", Fraction(3, 4)),
        ("wait...5", 5),
        ("3/4 of it", Fraction(3, 4)),
        ("1e-05", Fraction(1, 100000)),
        (r"\boxed{042}", 42),
        ("9007199254740993", 2**53 + 1),
        ("no digits", None),
    ],
)
def test_last_number(text, expected):
    assert answers.last_number(text) == expected


@given(st.integers())
def test_last_number_reads_what_python_writes(number):
    assert answers.last_number(f"First 7, then {number:,}.") == number


def test_a_runaway_number_is_just_wrong():
    assert not answers.final_number("9" * 6000 + "/" + "7" * 6000, "9")


def test_two_texts_without_a_number_do_not_match():
    assert not answers.final_number("none", "none")


@pytest.mark.parametrize("text", ['{"a": 1}', " [1, 2]\n", '```json\n{"a": "```"}\n```'])
def test_valid_json(text):
    assert answers.valid_json(text)


@pytest.mark.parametrize("text", ["1", '"a"', '{"a": NaN}', '{"a": 1} and more', "{'a': 1}", "", "[" * 5000])
def test_invalid_json(text):
    assert not answers.valid_json(text)


def test_rewards_are_weighted_and_named():
    rewards = rewards_of(
        {"name": "final_number", "weight": 2},
        {"name": "exact_match", "field": "gold"},
        {"name": "regex", "weight": 0.25, "pattern": r"^It"},
        {"name": "regex", "weight": -0.5, "pattern": r"\.$"},
    )
    (earned,) = rewards([episode("It is 0.", answer=0, gold="0")])
    assert earned.values == {"final_number": 1, "exact_match": 0, "regex": 1, "regex_4": 1}
    assert earned.total == 1.75


@pytest.mark.parametrize("fields", [{"gold": "4"}, {"answer": None}, {"answer": "four"}])
def test_a_row_that_cannot_be_rewarded_is_named(fields):
    with pytest.raises(InputError, match=r"a\.jsonl:7.*'answer'"):
        rewards_of("final_number").check([row(**fields)])


def test_a_function_sees_its_globals_and_cannot_edit_the_row(custom):
    rewards = custom(
        "import math\ndef half(n):\n return math.ldexp(n, -1)\n"
        "def score(completion, row):\n return half(row['limits'].pop() + len(completion))"
    )
    attempt = episode("abc", limits=[1, 5])
    assert [rewards([attempt])[0].values for _ in range(2)] == [{"score": 4.0}] * 2


def test_each_file_imports_its_own_neighbours(tmp_path):
    for number in (1, 2):
        (folder := tmp_path / str(number)).mkdir()
        (folder / "neighbour.py").write_text(f"VALUE = {number}")
        (folder / "late_neighbour.py").write_text(f"VALUE = {10 * number}")
        (folder / "mine.py").write_text(
            "from neighbour import VALUE\n"
            "def score(completion, row):\n import late_neighbour\n return VALUE + late_neighbour.VALUE"
        )
        assert rewards_of(f"{folder}/mine.py:score")([episode("a")])[0].total == 11 * number


@pytest.mark.parametrize(
    ("parameters", "body", "cause"),
    [
        ("completion, row", "row['nope']", "KeyError: 'nope' (mine.py, line 2)"),
        ("completion, row", "float('nan')", "returned nan"),
        ("completion, row", "float('inf')", "returned inf"),
        ("completion, row", "None", "returned None"),
        ("completion, row", "'1'", "returned '1'"),
        ("completion, row", "[1.0]", "returned [1.0]"),
        ("completions, **columns", "columns['nope']", "KeyError: 'nope' (mine.py, line 2)"),
        ("completions, **columns", "1.0", "returned 1.0"),
        ("completions, **columns", "[1, 2]", "returned [1, 2]"),
        ("completions, **columns", "['1']", "returned ['1']"),
    ],
)
@pytest.mark.parametrize("kind", ["def", "async def"])
def test_a_failing_function_names_the_row(custom, kind, parameters, body, cause):
    rewards = custom(f"{kind} score({parameters}):\n return {body}")
    with pytest.raises(InputError, match=rf"^a\.jsonl:7: .*{re.escape(cause)}.*'text'"):
        rewards([episode("text")])


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("def other(completion, row): ...", "It has: other"),
        ("def score(completion): ...", "must take (completion, row)"),
        ("def score(completions, gold, **columns): ...", "takes `gold`, but no row has such a column"),
        ("def score(:", "SyntaxError"),
        ("import not_installed", "ModuleNotFoundError"),
    ],
)
def test_a_bad_file_is_refused_before_it_is_called(custom, source, cause):
    with pytest.raises(InputError, match=re.escape(cause)):
        custom(source).check([row()])


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ("exact", "exact_match"),
        ({"name": "regex", "pattern": "("}, "not a regular expression"),
        ("missing.py:score", "does not exist"),
    ],
)
def test_a_bad_entry_is_refused_on_loading(entry, cause):
    with pytest.raises(InputError, match=cause):
        rewards_of(entry)


def test_a_function_for_trl_gets_what_trl_would_pass():
    got = {}

    def score(**arguments):
        got.update(arguments)
        arguments["log_metric"]("seen", 2)
        return [0.5, None]

    chat = [{"role": "system", "content": "Count."}, {"role": "user", "content": "Go"}]
    episodes, step = [episode("1<|endoftext|>", task="sum"), episode("2", prompt=chat)], Step(3, 10)
    rewards = rewards_of(score, {"name": "regex", "pattern": "1", "weight": 2})
    rewards.check([row(level=1)])
    assert [(own.values, own.total) for own in rewards(episodes, step)] == [
        ({"score": 0.5, "regex": 1}, 2.5),
        ({"regex": 0}, 0),
    ]
    assert got["prompts"] == ["Hi", chat]
    assert got["completions"] == ["1", [{"role": "assistant", "content": "2"}]]
    assert got["completion_ids"] == [own.ids for own in episodes]
    assert (got["task"], got["level"], "prompt" in got) == (["sum", None], [None, None], False)
    assert (got["trainer_state"].global_step, got["trainer_state"].max_steps, step.metrics) == (3, 10, [("seen", 2)])


@pytest.mark.parametrize(
    ("function", "total"),
    [
        (lambda completions, row: len(completions), 3),  # areno's form, whatever its names
        (lambda completion, row, **options: len(completion), 3),
        (lambda prompts, completions: [len(completions[0])], 3),
        (lambda completions, level, *, other=1, **columns: [level[0] + other], 5),
        (lambda completions, **columns: [float("nan")], None),
    ],
)
def test_the_form_of_a_function_is_told_by_its_parameters(function, total):
    assert rewards_of(function)([episode("abc", level=4)])[0].total == total


def test_trls_own_rewards_run_unchanged():
    theirs = pytest.importorskip("trl.rewards")
    rewards = rewards_of(theirs.think_format_reward, theirs.get_soft_overlong_punishment(8, 2))
    chat = [{"role": "user", "content": "Hi"}]
    earned = rewards([episode(text, prompt=chat) for text in ("<think>a long thought</think>4", "4")])
    assert [list(own.values.values()) for own in earned] == [[1, -1], [0, 0]]


def call(name="add", **arguments):
    return {"name": name, "arguments": arguments}


def written(*calls):
    return "\n".join(f"<tool_call>\n{json.dumps(own)}\n</tool_call>" for own in calls)


EXPECTED = [call(a=1, b=2), call("now")]
CALLING = [{"role": "user", "content": "Hi"}, {"role": "assistant", "tool_calls": EXPECTED}]


@pytest.mark.parametrize(
    "columns",
    [{"messages": CALLING}, {"answer": EXPECTED}, {"answer": json.dumps(EXPECTED)}, {"answer": written(*EXPECTED)}],
)
def test_tool_call_gives_half_for_the_tool_and_half_for_its_arguments(columns):
    texts = {
        written(call("now"), call(b=2, a=1)): 1,
        written(call("now"), call(a=1, b="2")): 0.75,
        written(call("now")): 0.5,
        written(*EXPECTED, call("now")): 2 / 3,
        "<tool_call>{add(1, 2)}</tool_call>": 0,
        "": 0,
    }
    earned = rewards_of("tool_call")([episode(text, **columns) for text in texts])
    assert [own.total for own in earned] == list(texts.values())


def test_where_the_answer_is_text_no_call_is_right():
    rewards = rewards_of("tool_call", "exact_match")
    earned = rewards([episode("4", answer="4"), episode(written(call()), answer="4"), episode("", messages=CALLING)])
    assert [own.total for own in earned] == [2, 0, 0]
    with pytest.raises(InputError, match="no call in any row's answer"):
        rewards.check([row(answer='{"name": "Ada"}')])


@pytest.mark.parametrize(
    ("reward", "columns", "line", "warning"),
    [
        ("final_number", {"answer": "So 4."}, "gives 1 for the answer of a.jsonl:7, 'So 4.'", None),
        ("tool_call", {"messages": CALLING}, "gives 1 for", None),
        ("tool_call", {"answer": EXPECTED}, "gives 1 for", None),
        ("exact_match", {"messages": CALLING}, "gives no value for", "The reward `tool_call` scores calls"),
        (lambda completion, row: completion == row["answer"], {"answer": 4}, "gives 0 for", "earns nothing"),
        (lambda completion, row: 0, {}, "on a.jsonl:7, for want of a right answer", None),
    ],
)
def test_a_review_says_what_the_right_answer_earns(caplog, reward, columns, line, warning):
    with caplog.at_level(logging.WARNING, "areno"):
        (said,) = rewards_of(reward).review([row(**columns)])
    assert line in said
    assert warning in caplog.text if warning else not caplog.text
