import re
from fractions import Fraction
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from areno.errors import InputError
from areno.rl import answers
from areno.rl.rewards import Rewards


def reward(name, weight=1.0, field="answer", pattern=None):
    return SimpleNamespace(name=name, weight=weight, field=field, pattern=pattern)


@pytest.fixture
def custom(tmp_path):
    def load(source, function="score"):
        (tmp_path / "mine.py").write_text(source)
        return Rewards([reward(f"{tmp_path / 'mine.py'}:{function}")])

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
    rewards = Rewards(
        [
            reward("final_number", 2.0),
            reward("exact_match", field="gold"),
            reward("regex", 0.25, pattern=r"^It"),
            reward("regex", -0.5, pattern=r"\.$"),
        ]
    )
    values = rewards("It is 0.", {"answer": 0, "gold": "0"}, "a.jsonl:1")
    assert values == {"final_number": 1, "exact_match": 0, "regex": 1, "regex_4": 1}
    assert rewards.total(values) == 1.75


@pytest.mark.parametrize("fields", [{"solution": "4"}, {"answer": None}, {"answer": "four"}])
def test_a_row_that_cannot_be_rewarded_is_named(fields):
    with pytest.raises(InputError, match=r"a\.jsonl:3.*'answer'"):
        Rewards([reward("final_number")]).check(fields, "a.jsonl:3")


def test_a_function_sees_its_globals_and_cannot_edit_the_row(custom):
    rewards = custom(
        "import math\ndef half(n):\n return math.ldexp(n, -1)\n"
        "def score(completion, row):\n return half(row['limits'].pop() + len(completion))"
    )
    row = {"limits": [1, 5]}
    assert [rewards("abc", row, "a.jsonl:1") for _ in range(2)] == [{"score": 4.0}] * 2


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("row['nope']", "KeyError: 'nope' (mine.py, line 2)"),
        ("float('nan')", "returned nan"),
        ("float('inf')", "returned inf"),
        ("None", "returned None"),
        ("'1'", "returned '1'"),
        ("[1.0]", "returned [1.0]"),
    ],
)
def test_a_failing_function_names_the_row(custom, body, cause):
    rewards = custom(f"def score(completion, row):\n return {body}")
    with pytest.raises(InputError, match=rf"^a\.jsonl:7: .*{re.escape(cause)}.*'text'"):
        rewards("text", {}, "a.jsonl:7")


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("def other(completion, row): ...", "It has: other"),
        ("def score(completions, **kwargs): ...", "must take (completion, row)"),
        ("def score(:", "SyntaxError"),
        ("import not_installed", "ModuleNotFoundError"),
    ],
)
def test_a_bad_file_is_refused_on_loading(custom, source, cause):
    with pytest.raises(InputError, match=re.escape(cause)):
        custom(source)


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        (reward("exact"), "exact_match"),
        (reward("regex"), "needs a pattern"),
        (reward("regex", pattern="("), "not a regular expression"),
        (reward("missing.py:score"), "does not exist"),
    ],
)
def test_a_bad_entry_is_refused_on_loading(entry, cause):
    with pytest.raises(InputError, match=cause):
        Rewards([entry])
