"""Thinking modes and template variables, from the rows to the saved template."""

import datetime

import pytest

from areno.data import as_trained, prepare, thinking_mode
from areno.errors import InputError
from areno.recipe import load_recipe
from tests import tiny
from tests.data import styles
from tests.data.styles import answer, chat, prompt_ids, question, shown, trained_spans

PLAIN, REASONED = {"messages": chat("Q", "A")}, {"messages": [question("Q"), answer("A", "R")]}
OFF_BY_DEFAULT = styles.TEMPLATES["reasoning"].replace("thinking is false", "not thinking")


@pytest.fixture
def prepared(tmp_path):
    def prepared(rows, *overrides, template="reasoning", earlier=None):
        """The data, and the tokenizer that would be saved."""
        recipe = load_recipe({"model": "any", "data": str(tiny.write_jsonl(tmp_path / "rows.jsonl", rows))}, overrides)
        data = prepare(recipe, tokenizer := styles.tokenizer(template), quiet=True, earlier=earlier)
        return data, as_trained(tokenizer, recipe, data.summary).tokenizer

    return prepared


@pytest.mark.parametrize("template", ["reasoning", OFF_BY_DEFAULT], ids=["on by default", "off by default"])
@pytest.mark.parametrize(
    ("row", "overrides", "mode"),
    [
        (PLAIN, [], False),
        (REASONED, [], True),
        (PLAIN, ["data.template_options.thinking=true"], True),
        (PLAIN | {"chat_template_kwargs": {"thinking": False}}, ["data.template_options.thinking=true"], False),
        (PLAIN | {"chat_template_kwargs": '{"thinking": true}'}, [], True),
    ],
)
def test_a_model_trained_in_one_mode_defaults_to_it(prepared, template, row, overrides, mode):
    data, saved = prepared([row], *overrides, template=template)
    original, asked = styles.tokenizer(template), chat("Q")
    [(prompt, _)] = trained_spans(data.train[0].sequences)
    assert prompt == prompt_ids(original, asked, thinking=mode) == prompt_ids(saved, asked)
    assert prompt != prompt_ids(saved, asked, thinking=not mode) == prompt_ids(original, asked, thinking=not mode)
    assert data.summary["template"]["defaults"] == {"thinking": mode}
    assert thinking_mode(data.summary).startswith("on in every turn" if mode else "off in every turn")


def test_a_model_trained_in_both_modes_keeps_its_template(prepared):
    data, saved = prepared([PLAIN, REASONED, REASONED])
    assert saved.chat_template == styles.tokenizer("reasoning").chat_template
    assert thinking_mode(data.summary) == (
        "on in 2 turns and off in 1; the saved chat template defaults to on, and `thinking` chooses"
    )


def test_a_rows_variables_reach_the_template_and_those_of_all_rows_become_defaults(prepared):
    template = "{{ effort }} {{ mood }}" + styles.TEMPLATES["chatml"]
    rows = [PLAIN | {"chat_template_kwargs": {"effort": "low", "mood": mood}} for mood in ("calm", "<|im_end|>")]
    data, saved = prepared(rows, template=template)
    assert [shown(row.sequences[0], saved)[:8] for row in data.train] == ["low calm", "low <|im"]
    assert [list(row.sequences[0].ids).count(saved.vocab["<|im_end|>"]) for row in data.train] == [3, 3]
    assert saved.decode(prompt_ids(saved, chat("Q"))).startswith("low <|im_start|>")
    assert thinking_mode(data.summary) is None


def test_a_prompt_to_sample_from_takes_its_rows_mode(prepared):
    row = {"prompt": "Q", "answer": "A", "chat_template_kwargs": {"thinking": False}}
    data, saved = prepared([row], "method=grpo", "grpo.rewards=exact_match")
    expected = prompt_ids(styles.tokenizer("reasoning"), chat("Q"), thinking=False)
    assert data.train[0].sequences[0].ids.tolist() == expected == prompt_ids(saved, chat("Q"))


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ("off", "expected an object like"),
        ({"thinking": "false"}, "`thinking` is 'false'. Use true or false"),
        ({"messages": []}, "`messages` is not a variable that a row can set"),
    ],
)
def test_bad_variables_are_named_with_their_row(prepared, variables, message):
    with pytest.raises(InputError, match=f"rows.jsonl:2: .*{message}"):
        prepared([PLAIN, PLAIN | {"chat_template_kwargs": variables}])


def test_a_run_of_the_release_is_saved_with_what_it_wrote_as_text(prepared):
    data, saved = prepared([PLAIN | {"tools": styles.TOOLS}], template="chatml")
    del data.summary["template"]
    recipe = load_recipe({"model": "any", "data": "unused"})
    assert as_trained(styles.tokenizer(), recipe, data.summary).tokenizer.chat_template == saved.chat_template
    assert "fetch" in saved.decode(prompt_ids(saved, chat("Q"), styles.TOOLS))


def test_a_run_keeps_the_day_that_its_template_wrote(prepared):
    template = "{{ strftime_now('%Y') }}" + styles.TEMPLATES["chatml"]
    data, saved = prepared([PLAIN], template=template)
    assert data.summary["template"]["date"] == str(datetime.date.today())
    data.summary["template"]["date"] = "1999-12-31"
    again, _ = prepared([PLAIN], template=template, earlier=data.summary)
    assert shown(again.train[0].sequences[0], saved).startswith("1999<|im_start|>")
