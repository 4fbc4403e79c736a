import csv
import gzip
import io
import json
import re

import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from areno.data import readers, samples
from areno.data.readers.record import MAX_ROW_CHARACTERS
from areno.errors import InputError
from areno.recipe import load_recipe

PAIRS = [('Say "café", twice', "café\ncafé"), ("Agent?", "007"), ("Price; in €?", "1.50")]
CSV = 'question,answer\n"Say ""café"", twice","café\ncafé"\nAgent?,007\n"Price; in €?",1.50\n'
SEMICOLONS = 'question;answer\n"Say ""café"", twice";"café\ncafé"\nAgent?;007\n"Price; in €?";1.50\n'
TABS = 'question\tanswer\n"Say ""café"", twice"\t"café\ncafé"\nAgent?\t007\nPrice; in €?\t1.50\n'
ROWS = [{"question": question, "answer": answer} for question, answer in PAIRS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def read(path, content=None, **source):
    if content is not None:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return list(samples(load_recipe({"model": "any", "data": {"train": {"path": path, **source}}}), "train"))


def pairs(found):
    return [tuple(message["content"] for message in sample.messages) for sample in found]


FORMS = {
    "plain.csv": CSV,
    "bom.csv": "\ufeff" + CSV,
    "crlf.csv": CSV.replace("\n", "\r\n"),
    "old-mac.csv": CSV.replace("\n", "\r"),
    "windows.csv": CSV.encode("cp1252"),
    "utf16.csv": CSV.encode("utf-16"),
    "utf16-unmarked.csv": CSV.encode("utf-16-be"),
    "utf32.csv": CSV.encode("utf-32"),
    "blank-rows.csv": "\n" + CSV.replace("Agent", "\n,\n Agent").replace(" Agent", "Agent") + ",\n\n",
    "semicolons.csv": SEMICOLONS,
    "declared.csv": "sep=;\n" + SEMICOLONS,
    "title.csv": "Questions, March 2025\nAnswer\n\n" + SEMICOLONS,
    "names.csv": CSV.replace("question,answer", " Question ,ANSWER,,"),
    "joined.csv": CSV.replace("Agent", "\ufeffquestion,answer\nAgent"),
    "fenced.csv": f"```csv\n{CSV}```\n",
    "UPPER.CSV.GZ": gzip.compress(CSV.encode()),
    "tabs.tsv": TABS,
    "excel-unicode.txt": TABS.encode("utf-16"),
    "plain.jsonl": JSONL,
    "bom.jsonl": "\ufeff" + JSONL.replace("\n", "\r\n\r\n"),
    "joined.jsonl": JSONL.replace("\n", "\n\ufeff"),
    "number.jsonl": JSONL.replace('"1.50"', "1.50"),
    "lines.json": JSONL,
    "no-suffix": JSONL,
    "notepad.jsonl.txt": JSONL,
    "zipped.jsonl.gz": gzip.compress(JSONL.encode("utf-16")),
    "array.jsonl": json.dumps(ROWS),
    "array.json": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"meta": {"data": [1]}, "data": ROWS, "count": 3}, indent=1),
    "pretty.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
}


@pytest.mark.parametrize("name", FORMS)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, name):
    assert pairs(read(tmp_path / name, FORMS[name])) == PAIRS


def test_parquet_rows_of_mixed_layouts_keep_their_own(tmp_path):
    table = {"question": ["Q", None], "answer": [7, None], "messages": [None, [{"role": "user", "content": "M"}]]}
    parquet.write_table(pyarrow.table(table), tmp_path / "rows.parquet")
    assert pairs(read(tmp_path / "rows.parquet")) == [("Q", "7"), ("M",)]


def test_a_parquet_tool_call_does_not_gain_the_arguments_of_others(tmp_path):
    calls = [{"function": {"name": "f", "arguments": arguments}} for arguments in ({"x": 1}, {"y": 2})]
    rows = [{"messages": [{"role": "assistant", "content": None, "tool_calls": [call]}]} for call in calls]
    parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet")
    found = [sample.messages[0]["tool_calls"][0]["function"] for sample in read(tmp_path / "rows.parquet")]
    assert found == [call["function"] for call in calls]


def test_one_column_needs_no_quotes_and_a_row_is_not_taken_for_the_header(tmp_path):
    assert [sample.text for sample in read(tmp_path / "a.csv", 'text\nOne, two\n"Three; four"\n')] == [
        "One, two",
        "Three; four",
    ]
    assert [sample.text for sample in read(tmp_path / "a.csv", "text,kind\na,b\nquestion,answer\n")] == [
        "a",
        "question",
    ]


@pytest.mark.parametrize(
    ("name", "lines"), [("title.csv", [5, 7, 8]), ("bom.jsonl", [1, 3, 5]), ("array.json", [2, 6, 10])]
)
def test_a_row_knows_the_line_it_starts_on(tmp_path, name, lines):
    assert [sample.record.line for sample in read(tmp_path / name, FORMS[name])] == lines


TEXT = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0\r\x1a") | st.sampled_from('",;\t\n '))
TABLES = st.lists(st.tuples(TEXT.map("Q{}".format), TEXT), min_size=1, max_size=5)
ENCODINGS = st.sampled_from(["utf-8", "utf-8-sig", "utf-16"])


@given(TABLES, st.sampled_from(",;\t|"), st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]), ENCODINGS)
def test_any_text_survives_a_table(tmp_path_factory, rows, delimiter, quoting, encoding):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, quoting=quoting).writerows([("prompt", "response"), *rows])
    assert pairs(read(tmp_path_factory.getbasetemp() / "any.csv", text.getvalue().encode(encoding))) == rows


@given(TABLES, st.booleans(), st.sampled_from([None, 1]), ENCODINGS)
def test_any_text_survives_json(tmp_path_factory, rows, as_array, indent, encoding):
    objects = [{"prompt": prompt, "response": response} for prompt, response in rows]
    text = "\n".join(
        json.dumps(value, indent=indent, ensure_ascii=False) for value in ([objects] if as_array else objects)
    )
    assert pairs(read(tmp_path_factory.getbasetemp() / "any.json", text.encode(encoding))) == rows


@given(
    st.sampled_from(["plain.csv", "plain.jsonl", "array.json", "wrapped.json"]),
    st.integers(0, 150),
    st.binary(max_size=3),
)
def test_a_damaged_file_is_read_or_refused_but_never_a_crash(tmp_path_factory, name, at, damage):
    content = FORMS[name].encode()
    try:
        found = read(tmp_path_factory.getbasetemp() / name, content[:at] + damage + content[at + 1 :])
    except InputError as error:
        assert name in str(error)
    else:
        assert len(found) >= 2


def test_rows_across_the_reading_buffer_keep_their_text_and_lines(tmp_path):
    rows = [{"prompt": "é" * (7 * number), "response": str(number)} for number in range(1, 900)]
    found = read(tmp_path / "large.json", json.dumps(rows, indent=1, ensure_ascii=False))
    assert [sample.record.values for sample in found] == rows
    assert [sample.record.line for sample in found] == list(range(2, 4 * len(rows), 4))


def test_a_lone_row_with_a_list_of_objects_is_no_wrapper(tmp_path):
    row = {"question": "Q", "answer": "A", "passages": [{"text": "P"}]}
    assert pairs(read(tmp_path / "a.json", json.dumps(row))) == [("Q", "A")]


def test_tabs_without_quoting_keep_their_quotes(tmp_path):
    assert pairs(read(tmp_path / "a.tsv", 'prompt\tresponse\n"Hi" he said\t"Yes"\n')) == [('"Hi" he said', '"Yes"')]


def test_a_text_file_is_a_document_and_a_long_one_is_cut_between_paragraphs(tmp_path, monkeypatch):
    text = "One, two.\n\nThree; four\nand five.\n\nSix."
    assert [sample.text for sample in read(tmp_path / "book.txt", text)] == [text]
    monkeypatch.setattr(readers, "DOCUMENT_CHARACTERS", 18)
    found = [(sample.text, sample.record.line) for sample in read(tmp_path / "book.txt")]
    assert found == [("One, two.\n\n", 1), ("Three; four\nand five.\n\n", 3), ("Six.", 6)]


def test_folders_and_globs_give_their_data_files_in_order(tmp_path):
    folder = tmp_path / "set [v2]"
    folder.mkdir()
    for name in ("b.txt", "a.txt", "README.md", ".hidden.txt", "script.py"):
        (folder / name).write_text(name)
    assert [sample.text for sample in read(folder)] == ["a.txt", "b.txt"]
    assert [sample.text for sample in read(folder / "*.txt")] == ["a.txt", "b.txt"]


def test_another_code_page_is_refused_until_it_is_named(tmp_path):
    content = "question,answer\nПривет,Здравствуйте\n".encode("cp1251")
    with pytest.raises(InputError, match=r"a.csv:2: neither UTF-8 nor Windows-1252.*encoding: cp1251"):
        read(tmp_path / "a.csv", content)
    assert pairs(read(tmp_path / "a.csv", encoding="cp1251")) == [("Привет", "Здравствуйте")]


GOOD = '{"prompt": "a", "response": "b"}\n'
REFUSED = {
    "broken.jsonl": (GOOD + '{"prompt": "a" "response"}\n' + GOOD, ":2: not valid JSON at column 16"),
    "comma.jsonl": (GOOD + '{"prompt": "a",}\n', ":2: not valid JSON .* a comma with nothing after it"),
    "cut.jsonl": (GOOD + '{"prompt": "a', ":2: the file ends in the middle of this row"),
    "cut.json": ("[\n" + GOOD, ":1: this array has no closing"),
    "twice.jsonl": (GOOD + '{"text": "a", "text": "b"}', ":2: the key 'text' stands twice"),
    "bare.jsonl": (GOOD + '"text"', ":2: a row must be an object"),
    "minified.json": (f'[{GOOD.strip()}, {{"prompt": "a"}}]', r":1 \(row 2 of the line\): no layout"),
    "deep.jsonl": ('{"text": ' + "[" * 70 + "]" * 70 + "}", ":1: the row nests deeper than the limit of 64"),
    "deeper.jsonl": ('{"text": ' + "[" * 100_000, ":1: the row nests deeper"),
    "mixed.jsonl": (JSONL.encode() + JSONL.encode("cp1252"), ":4: not UTF-8, though other parts of the file are"),
    "cut.jsonl.gz": (gzip.compress(JSONL.encode())[:-12], ": the gzip data is damaged or cut short"),
    "extra.csv": ("question,answer\na,b\nHi, you,b\n", r":3: 3 cell\(s\), but the header has 2"),
    "short.csv": ("question,answer\na,two\nlines\n", r":3: 1 cell\(s\), but the header has 2"),
    "quote.csv": ('question,answer\na,b\n"open,b\nc,d\n', ':3: a "quote" is not closed'),
    "twice.csv": ("question,answer,answer\na,b,c\n", ":1: two columns are named 'answer'"),
    "headless.csv": ("Hi,Hello\nBye,Goodbye\n", ":2: no layout .* a table has its header"),
    "book.xlsx": (b"PK\x03\x04", ": not a known kind of data file .* Save the sheet as CSV"),
    "cut.parquet": (b"PAR1 and no more", ": not a whole Parquet file"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_bad_file_is_refused_with_its_line_and_cause(tmp_path, name):
    content, message = REFUSED[name]
    with pytest.raises(InputError, match=re.escape(name) + message):
        read(tmp_path / name, content)


@pytest.mark.parametrize(("name", "start"), [("a.jsonl", '\n{"text": "'), ("a.csv", "text\n")])
def test_a_row_beyond_the_limit_is_refused(tmp_path, name, start):
    with pytest.raises(InputError, match=":2: the row is longer than the limit"):
        read(tmp_path / name, start + "x" * (MAX_ROW_CHARACTERS + 1) + '"}\n')


def test_a_missing_file_names_its_neighbour(tmp_path):
    (tmp_path / "train.jsonl").touch()
    with pytest.raises(InputError, match=r"no such file. Did you mean train.jsonl\?"):
        read(tmp_path / "trian.jsonl")
