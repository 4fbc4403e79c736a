import json

import pytest

from areno.recipe import load_recipe, write_recipe
from tests import tiny
from tests.cli.shell import areno


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_recipe(load_recipe(tiny.recipe(tmp_path)), tmp_path / "recipe.yaml")
    (tmp_path / "model/model.safetensors").unlink()
    return "recipe.yaml"


def dumped(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_check_shows_rows_counts_and_memory_without_weights(recipe, tmp_path):
    (tmp_path / "a.csv").write_text("id,question,answer\n1,[bold]Hi\x1b[2J,Hello\n2,Empty,\n3,Hi,Yo\n4,Hi,Yo\n")
    status, out, err = areno("check", recipe, "data.train=a.csv", "data.eval=a.csv")
    assert (status, err) == (0, "")
    assert "<|im_start|>user\n[bold]Hi\\x1b[2J<|im_end|>\n<|im_start|>assistant\n⟦Hello<|im_end|>⟧\n" in out
    for line in (
        "a.csv: 4 rows read, 3 kept",
        "question as prompt",
        "1 row dropped: empty answer (a.csv:3)",
        "1 duplicate",
    ):
        assert line in out
    assert "3 rows are also in train" in out
    assert "estimated memory" in out


def test_the_dump_has_each_kept_row_once_in_file_order(recipe, tmp_path):
    rows = list(tiny.conversations(6))
    tiny.write_jsonl(tmp_path / "train.jsonl", [*rows[:2], {"text": " "}, *rows[2:]])
    assert areno("check", recipe, "data.eval=0.34", "data.train.weight=2", "--dump", "dump.jsonl").status == 0
    lines, tokenizer = dumped(tmp_path / "dump.jsonl"), tiny.tokenizer()
    assert [line["line"] for line in lines] == [1, 2, 4, 5, 6, 7]
    assert sum(line["held_out"] for line in lines) == 2
    for line, row in zip(lines, rows, strict=True):
        ids = tokenizer.apply_chat_template(row["messages"]).input_ids
        start = len(tokenizer.apply_chat_template(row["messages"][:1], add_generation_prompt=True).input_ids)
        assert (line["input_ids"], line["labels"]) == (ids, [-100] * start + ids[start:-1] + [-100])


def test_the_dump_of_a_pair_has_both_sides(recipe, tmp_path):
    tiny.write_jsonl(tmp_path / "train.jsonl", [{"prompt": "Q", "chosen": "red", "rejected": "blue"}])
    assert areno("check", recipe, "method=dpo", "data.eval=null", "--dump", "dump.jsonl").status == 0
    [line] = dumped(tmp_path / "dump.jsonl")
    answers = [[token for token in line[key] if token != -100] for key in ("labels", "rejected_labels")]
    assert tiny.tokenizer().batch_decode(answers) == ["red<|im_end|>", "blue<|im_end|>"]


def test_a_tokenizer_alone_is_enough_to_check_data(recipe, tmp_path):
    (tmp_path / "model/config.json").unlink()
    status, out, _ = areno("check", recipe)
    assert status == 0
    assert "enough to check data, but not to train" in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--dump", "train.jsonl"], "would overwrite"),
        (["--dump", "no/folder.jsonl"], "cannot be written"),
        (["lora.targets=q_prj"], "Did you mean q_proj?"),
        (["model=./nowhere"], "nowhere"),
        (["data.chat_template=none.jinja"], "none.jinja: cannot be read"),
        (["method=grpo", "grpo.rewards={name: exact_match, field: gold}"], "train.jsonl:1"),
    ],
)
def test_a_mistake_is_one_message_and_status_2(recipe, tmp_path, arguments, message):
    before = (tmp_path / "train.jsonl").read_text()
    status, _, err = areno("check", recipe, *arguments)
    assert (status, err.count("error:")) == (2, 1)
    assert message in err
    assert (tmp_path / "train.jsonl").read_text() == before


def test_each_reward_is_tried_on_a_rows_own_answer(recipe):
    status, out, err = areno("check", recipe, "method=grpo", "grpo.rewards=[exact_match, valid_json]")
    assert status == 0 and "the reward exact_match gives 1 for the answer of" in out
    assert err.count("earns nothing") == 1 and "earns nothing from the reward valid_json" in err
