import json
import re
import shutil
import tracemalloc
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from areno.data import cache, load_tokenizer, prepare
from areno.data.chat.template import Template
from areno.data.control import ControlTokens
from areno.data.pieces import WINDOW
from areno.errors import InputError
from areno.recipe import load_recipe
from tests import tiny
from tests.data import styles
from tests.data.styles import chat, shown


def pairs(count, name="q"):
    return [{"prompt": f"{name}{number}", "response": "yes"} for number in range(count)]


@pytest.fixture
def tokenizer():
    return styles.tokenizer("mistral")


@pytest.fixture
def prepared(tmp_path, tokenizer, monkeypatch):
    monkeypatch.setenv("ARENO_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)

    def prepared(rows, *overrides, tokenizer=tokenizer):
        if rows is not None:
            tiny.write_jsonl("rows.jsonl", rows)
        return prepare(load_recipe({"model": "any", "data": "rows.jsonl"}, overrides), tokenizer)

    return prepared


@pytest.fixture
def encodings(monkeypatch):
    """Grows by one each time a source is encoded."""
    calls, write = [], cache.write_store
    monkeypatch.setattr(cache, "write_store", lambda *arguments: calls.append(1) or write(*arguments))
    return calls


def test_a_limit_takes_a_sources_first_rows_and_reads_no_further(prepared):
    for limit, lines in [(3, [1, 2, 3]), (2, [1, 2])]:
        data = prepared([*pairs(5), {"no": "layout"}], f"data.train={{path: rows.jsonl, limit: {limit}}}")
        assert [row.line for row in data.train] == lines


def test_rows_without_anything_to_learn_are_dropped_and_counted(prepared, caplog):
    muted = [chat("a", "b")[0], {"role": "assistant", "content": "b", "weight": 0}]
    rows = [{"prompt": "a", "response": None}, {"prompt": " ", "response": "b"}, {"messages": chat("a")}]
    rows += [{"messages": muted}, {"text": " "}, {"prompt": "a" * 50, "response": "b"}, *pairs(1), *pairs(1)]
    data = prepared(rows, "data.max_length=40")
    dropped = {reason: tally["first"][0][-1] for reason, tally in data.summary["train"]["dropped"].items()}
    reasons = ["empty answer", "empty prompt", "no answer", "no trained token", "empty text", "longer than 40 tokens"]
    assert dropped == dict(zip(reasons, "123456", strict=True))
    assert [(row.index, row.line) for row in data.train] == [(0, 7), (1, 8)]
    assert data.summary["train"]["duplicates"] == 1
    assert "1 row dropped: longer than 40 tokens (rows.jsonl:6)" in caplog.text


def test_the_summary_counts_what_the_rows_hold(prepared):
    data = prepared([{"prompt": "q" * (9 * n + 1), "response": "yes" * (n + 1)} for n in range(12)])
    summary, lengths = json.loads(json.dumps(data.summary))["train"], [row.token_count for row in data.train]
    assert data.train.token_counts.tolist() == lengths
    assert (summary["tokens"], summary["longest"]) == (sum(lengths), max(lengths))
    assert summary["trained_tokens"] == sum(row.sequences[0].trained.sum() for row in data.train)
    assert sum(bin_["rows"] for bin_ in summary["histogram"]) == 12
    for bin_ in summary["histogram"]:
        assert bin_["rows"] == sum(bin_["from"] <= length <= bin_["to"] for length in lengths)


@pytest.mark.parametrize(
    ("rows", "overrides", "message"),
    [
        ([], [], "rows.jsonl: there are no rows in it"),
        (pairs(2), ["data.max_length=4"], r"no row is left to learn from \(longer than 4 tokens: 2.*Raise `data.max"),
        (pairs(2), ["data.max_length=4", "data.overlong=truncate"], "no trained token among the first 4"),
        (
            pairs(2),
            ["data.max_length=4", "data.overlong=error"],
            r"rows.jsonl:1: at least \d+ tokens, but `data.max_length` is 4",
        ),
        (pairs(1), ["data.eval=0.5"], "there is only one"),
        ([*pairs(1), {"prompt": "\ud83d", "response": "b"}], [], "rows.jsonl:2: .*half of a character"),
        ([{"input_ids": [1, 10**12]}], [], "rows.jsonl:1: input_ids holds 1000000000000, but the tokenizer has"),
    ],
)
def test_data_that_cannot_be_trained_on_stops_the_run(prepared, rows, overrides, message):
    with pytest.raises(InputError, match=message):
        prepared(rows, *overrides)
    assert all(path.is_file() or (path / "index").exists() for path in cache.cache_folder().iterdir())


def test_a_row_that_the_template_refuses_is_named(prepared):
    with pytest.raises(InputError, match=r"rows.jsonl:2: the chat template refuses .* Roles must alternate"):
        prepared([*pairs(1), {"messages": chat("a") + chat("b", "c")}], tokenizer=styles.tokenizer("gemma"))


def test_long_text_is_split_so_that_every_token_is_predicted_once(prepared):
    rows = [{"text": "abcdefghijklmnopqrstuvwxyz"}]
    [whole] = prepared(rows).train
    for limit in (2, 7, 8, whole.token_count - 1):
        pieces = [row.sequences[0] for row in prepared(rows, f"data.max_length={limit}").train]
        assert max(map(len, pieces)) == limit
        assert [token for piece in pieces for token in piece.ids[1:]] == whole.sequences[0].ids[1:].tolist()


@pytest.mark.parametrize("overlong", ["drop", "truncate"])
@pytest.mark.parametrize(
    "row",
    [{"text": "a b " * 500_000}, {"prompt": "Q", "response": "a b " * 500_000}, {"messages": chat(*"ab" * 2500)}],
    ids=["text", "answer", "turns"],
)
def test_a_huge_row_costs_what_the_limit_needs(prepared, monkeypatch, row, overlong):
    tokenized, rendered, tokenize, render = [], [], ControlTokens.tokenize, Template.render
    monkeypatch.setattr(ControlTokens, "tokenize", lambda own, text: tokenized.append(len(text)) or tokenize(own, text))
    monkeypatch.setattr(
        Template, "render", lambda *given, **ask: rendered.append(len(given[1])) or render(*given, **ask)
    )
    settings = "data.max_length=64", f"data.overlong={overlong}"
    data = prepared([*pairs(1), row], *settings, tokenizer=styles.tokenizer("chatml"))
    assert [row.token_count for row in data.train][1:] == [64] * (overlong == "truncate")
    assert sum(tokenized) < 3 * WINDOW
    assert sum(rendered) < 10_000  # a prompt for every turn would be 6 million messages


def test_a_truncated_answer_gets_no_false_ending(prepared, tokenizer):
    data = prepared([{"prompt": "Q", "response": "ABCDEFGH"}], "data.max_length=21", "data.overlong=truncate")
    assert shown(data.train[0].sequences[0], tokenizer) == "<s>[INST] Q [/INST]« ABC»"
    assert list(data.summary["train"]["notes"]) == ["truncated to 21 tokens"]


def test_the_default_length_gives_way_to_a_shorter_context(prepared, tokenizer):
    tokenizer.model_max_length = 30
    rows = [*pairs(1), {"prompt": "Q" * 40, "response": "A"}]
    assert (len(prepared(rows).train), len(prepared(rows, "data.max_length=100").train)) == (1, 2)


def test_a_pair_trains_only_where_it_differs(prepared, tokenizer):
    rows = [{"prompt": chat("a", "b", "c"), "chosen": "d", "rejected": other} for other in ("e", "d", "")]
    data = prepared(rows, "method=dpo")
    [row] = data.train
    start = "<s>[INST] a [/INST] b</s>[INST] c [/INST]"
    assert [shown(sequence, tokenizer) for sequence in row.sequences] == [f"{start}« d</s>»", f"{start}« e</s>»"]
    assert set(data.summary["train"]["dropped"]) == {"chosen and rejected are the same", "empty answer"}


def test_a_grpo_row_is_its_prompt_and_its_fields(prepared, tokenizer):
    [row] = prepared([{"question": "Q", "answer": 4, "level": [1]}], "method=grpo", "grpo.rewards=exact_match").train
    assert shown(row.sequences[0], tokenizer) == "<s>[INST] Q [/INST]"
    assert (row.fields["answer"], row.fields["level"]) == (4, [1])


def test_held_out_rows_are_seeded_and_share_no_question_with_training(prepared):
    rows = [{"messages": chat(f"q{number // 2}", "a", "more", f"b{number}")} for number in range(40)]
    data = prepared(rows, "data.eval=0.2")
    held = [row.line for row in data.eval]
    assert len(held) == 8
    assert sorted(held + [row.line for row in data.train]) == list(range(1, 41))
    assert data.summary["overlap"] == {"rows": 0, "prompts": 0}
    assert [row.line for row in prepared(rows, "data.eval=0.2").eval] == held
    assert [row.line for row in prepared(rows, "data.eval=0.2", "train.seed=1").eval] != held


def test_rows_that_all_ask_the_same_can_still_be_held_out(prepared):
    data = prepared([{"prompt": "A poem", "response": str(number)} for number in range(10)], "data.eval=0.2")
    assert (len(data.train), len(data.eval)) == (8, 2)


def test_overlap_with_an_eval_file_is_counted(prepared):
    tiny.write_jsonl("eval.jsonl", [*pairs(2), {"prompt": "q2", "response": "no"}, *pairs(1, "new")])
    assert prepared(pairs(5), "data.eval=eval.jsonl").summary["overlap"] == {"rows": 2, "prompts": 3}


def test_weights_repeat_and_sample_rows_after_some_are_held_out(prepared):
    tiny.write_jsonl("more.jsonl", pairs(20, "more"))
    sources = "data.train=[{path: rows.jsonl, weight: 2.5}, {path: more.jsonl, weight: 0.25}]"
    data = prepared(pairs(4), sources)
    seen = Counter((row.file.endswith("more.jsonl"), row.line) for row in data.train)
    assert sorted(count for (more, _), count in seen.items() if not more) == [2, 2, 3, 3]
    assert [count for (more, _), count in seen.items() if more] == [1] * 5
    assert data.summary["train"]["duplicates"] == 0
    assert prepared(pairs(4), sources, "data.eval=0.5").summary["overlap"]["rows"] == 0


def test_a_hub_data_set_goes_through_the_datasets_package(prepared, encodings, tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    (tmp_path / "set").mkdir()
    tiny.write_jsonl("set/train.jsonl", pairs(3))
    for count in (2, 3, 2):
        assert prepared(None, f"data.train={{hub: set, split: 'train[:{count}]'}}").hash == prepared(pairs(count)).hash
    assert len(encodings) == 4
    with pytest.raises(InputError, match="set: this hub data set cannot be loaded"):
        prepared(None, "data.train={hub: set, split: other}")


def test_the_hash_follows_the_tokens_and_not_the_file(prepared, tmp_path):
    first = prepared(pairs(2)).hash
    (tmp_path / "sheet.csv").write_text("My rows\nQuestion;Answer\nq0;yes\n\nq1;yes\n")
    assert prepared(None, "data.train=sheet.csv").hash == first
    others = [prepared(pairs(2)[::-1]), prepared(pairs(2), "data.train_on=all"), prepared(pairs(2), "data.eval=0.5")]
    assert len({first, *(data.hash for data in others)}) == 4


def test_a_second_start_skips_the_work_even_if_the_file_moved(prepared, encodings):
    prepared([{"text": " "}, *pairs(3)])
    shutil.move("rows.jsonl", "moved.jsonl")
    data = prepared(None, "data.train=moved.jsonl", "data.eval=0.3", "train.seed=5")
    assert len(encodings) == 1
    assert data.train[0].file.endswith("moved.jsonl")
    assert data.summary["train"]["dropped"]["empty text"]["first"][0].endswith("moved.jsonl:1")


def test_whatever_decides_the_tokens_is_in_the_key(prepared, encodings):
    grown = styles.tokenizer("mistral")
    grown.add_tokens("q0")
    prepared(pairs(3))
    for overrides in (
        "data.train_on=all",
        "data.max_length=99",
        "data.template_options.a=1",
        "data.columns.text=prompt",
    ):
        prepared(None, overrides)
    for tokenizer in (grown, styles.tokenizer("chatml")):
        prepared(None, tokenizer=tokenizer)
    prepared(pairs(3, "r"))
    assert len(encodings) == 8


@pytest.mark.parametrize("part", ["index", "ids"])
def test_a_half_written_or_damaged_store_is_made_again(prepared, encodings, part):
    expected = prepared(pairs(3)).hash
    [path] = cache.cache_folder().glob(f"*/{part}")
    path.write_bytes(path.read_bytes()[:8])
    assert (prepared(None).hash, len(encodings)) == (expected, 2)


def test_of_several_at_once_one_encodes(prepared, encodings):
    tiny.write_jsonl("rows.jsonl", pairs(300))
    with ThreadPoolExecutor(3) as pool:
        hashes = set(pool.map(lambda own: prepared(None, tokenizer=own).hash, [styles.tokenizer() for _ in range(3)]))
    assert (len(hashes), len(encodings)) == (1, 1)


def test_the_cache_gives_up_the_stores_that_have_gone_unused_the_longest(prepared, monkeypatch, tmp_path):
    first, second = (prepared(pairs(9, name)).train for name in "ab")
    (tmp_path / "cache" / "tokens" / "notes").mkdir()
    size = sum(file.stat().st_size for file in first.stores[0].folder.iterdir())
    monkeypatch.setenv("ARENO_CACHE_GB", f"{2.5 * size / 1e9:.9f}")
    prepared(pairs(9, "a"))
    third = prepared(pairs(9, "c")).train
    assert [data.stores[0].folder.exists() for data in (first, second, third)] == [True, False, True]
    assert [row.line for row in second] == list(range(1, 10))  # a run that has it open goes on

    monkeypatch.setenv("ARENO_CACHE_GB", "0")
    prepared(None)
    assert {path.name for path in cache.cache_folder().glob("*/")} == {third.stores[0].folder.name, "notes"}
    monkeypatch.setenv("ARENO_CACHE_GB", "5 GB")
    with pytest.raises(InputError, match="ARENO_CACHE_GB is '5 GB'"):
        prepared(None)


def test_a_cache_that_cannot_be_written_says_what_to_do(prepared, tmp_path):
    (tmp_path / "cache").touch()
    with pytest.raises(InputError, match="set ARENO_CACHE to another folder"):
        prepared(pairs(1))


def test_memory_does_not_grow_with_the_text(prepared, monkeypatch):
    monkeypatch.setattr("areno.data.outcomes._BATCH_CHARACTERS", 10_000)
    peaks = []
    for count in (400, 600):
        tiny.write_jsonl("rows.jsonl", ({"prompt": "a", "response": "b", "unused": "x" * 20_000} for _ in range(count)))
        tracemalloc.start()
        prepared(None)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 200 * 20_000 / 10


@pytest.mark.parametrize(
    ("name", "method", "rows"),
    [
        ("gsm8k-test.jsonl", "sft", 300),
        ("oasst-chat.jsonl", "sft", 154),
        ("oasst-preference.jsonl", "sft", 207),
        ("oasst-preference.jsonl", "dpo", 207),
        ("self-instruct-alpaca.json", "sft", 427),
        ("glaive-toolcall.json", "sft", 300),
    ],
)
def test_public_data_sets_are_read_as_they_are(prepared, real_data, name, method, rows):
    tokenizer = styles.tokenizer("chatml")
    data = prepared(
        None, f"data.train={real_data / name}", f"method={method}", "data.max_length=99999", tokenizer=tokenizer
    )
    assert len(data.train) == rows
    texts = [shown(row.sequences[0], tokenizer) for row in data.train]
    assert all(re.search(r"(?s)<\|im_start\|>assistant\n«.+<\|im_end\|>»\n", text) for text in texts)
    if name.startswith("glaive"):
        assert sum(text.count("«<tool_call>") for text in texts) == 211


@pytest.mark.parametrize("row", [{"question": "red?", "answer": "blue"}, {"text": "red green blue"}])
def test_a_text_model_leaves_an_image_column_of_urls_and_names_unused(row, tmp_path):
    def tokens(name, *rows):
        data = {"train": str(tiny.write_jsonl(tmp_path / name, rows)), "eval": 0}
        recipe = load_recipe(tiny.recipe(tmp_path, data=data))
        return prepare(recipe, load_tokenizer(recipe)).hash

    named = [row | {"image": value} for value in ("https://example.com/a.jpg", "ubuntu:22.04")]
    assert tokens("named.jsonl", *named) == tokens("plain.jsonl", row, row)
