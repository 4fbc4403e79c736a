import bz2
import csv
import gzip
import io
import json
import lzma
import re
import zipfile

import openpyxl
import pandas
import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from areno.data import readers, samples
from areno.data.readers.record import MAX_ROW_CHARACTERS
from areno.errors import InputError
from areno.recipe import load_recipe
from areno.recipe.schema import Source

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


def zipped(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def workbook(**sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(buffer := io.BytesIO())
    return buffer.getvalue()


FRAME = pandas.DataFrame(ROWS, index=[7, 2, 5])
FRAME.reset_index(drop=True).to_feather(FEATHER := io.BytesIO())
SHEET = [("question", "answer"), *PAIRS]
ZSTD = pyarrow.compress(JSONL.encode(), "zstd", asbytes=True)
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
    **{f"{orient}.json": FRAME.to_json(orient=orient) for orient in ("columns", "index", "split", "table")},
    "lists.json": json.dumps(FRAME.to_dict("list")),
    "rows.jsonl.zst": ZSTD,
    "rows.csv.xz": lzma.compress(CSV.encode()),
    "rows.csv.bz2": bz2.compress(CSV.encode("utf-16")),
    "unpacked-by-a-browser.jsonl.gz": JSONL,
    "still-packed.jsonl": gzip.compress(JSONL.encode()),
    "from-a-mac.zip": zipped({"set/rows.csv": CSV, "set/README.md": "Hi", "__MACOSX/set/._rows.csv": "\0"}),
    "from-pandas.zip": zipped({"from-pandas": CSV}),
    "rows.feather": FEATHER.getvalue(),
    "rows.xlsx": workbook(rows=SHEET),
    "title.xlsx": workbook(notes=[["Made in March"]], rows=[["Questions"], [], *SHEET]),
    "in-a.zip": zipped({"rows.xlsx": workbook(rows=SHEET)}),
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


@pytest.mark.parametrize("by_column", [False, True])
def test_the_limit_is_for_a_row_and_not_for_the_object_around_the_rows(tmp_path, by_column):
    texts = [f"{number} " + "x" * 1_000_000 for number in range(21)]
    content = {"text": texts} if by_column else {"data": [{"text": text} for text in texts], "version": 1}
    assert [sample.text for sample in read(tmp_path / "a.json", json.dumps(content))] == texts


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]},
        {"input_ids": [5, 6, 7], "labels": [-100, 6, 7]},
        {"prompt": "Q", "response": {"city": "Oslo"}},
    ],
)
def test_a_lone_row_of_lists_or_objects_is_no_table(tmp_path, row):
    assert [sample.record.values for sample in read(tmp_path / "a.json", json.dumps(row))] == [row]


def test_a_workbook_gives_cells_as_shown_and_the_sheet_that_is_named(tmp_path):
    numbers = [("question", "answer"), (12, 0.1 + 0.2), ("Sure?", True)]
    with pytest.raises(InputError, match=r"the sheets 'one', 'two' all hold rows. Name one, as in .*a.xlsx/one"):
        read(tmp_path / "a.xlsx", workbook(one=SHEET, two=numbers))
    assert pairs(read(tmp_path / "a.xlsx" / "two")) == [("12", "0.3"), ("Sure?", "TRUE")]


def test_a_saved_data_set_gives_its_train_split(tmp_path):
    datasets = pytest.importorskip("datasets")
    splits = {"test": datasets.Dataset.from_list(ROWS[:1]), "train": datasets.Dataset.from_list(ROWS)}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "set", num_shards={"train": 2, "test": 1})
    assert (pairs(read(tmp_path / "set")), pairs(read(tmp_path / "set" / "test"))) == (PAIRS, PAIRS[:1])


@pytest.mark.parametrize(
    "text",
    [
        "Input, output, and errors\n\nA program has three streams, and each is a file.\n",
        "Question, answer\nis how the lesson goes.\nThen comes a test.\n",
        "Input, output, and errors",
    ],
)
def test_prose_that_starts_like_a_header_is_prose(tmp_path, text):
    assert [sample.text for sample in read(tmp_path / "a.txt", text)] == [text]


def test_a_typed_table_in_a_text_file_is_a_table(tmp_path):
    assert pairs(read(tmp_path / "a.txt", "input, output\nHi, Hello\nBye, Ciao\n")) == [
        ("Hi", "Hello"),
        ("Bye", "Ciao"),
    ]


def test_a_folder_gives_all_its_documents_and_names_what_it_leaves_out(tmp_path, caplog):
    documents = ["2024/may/a.txt", "2024/z.md", "b.rst", "c.markdown", "license_plates.txt", "readme-driven.md"]
    for name in [*documents, "README.md", "scan.pdf", ".draft.txt"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    assert [sample.text for sample in read(tmp_path)] == documents
    readers.check_files(Source(path=tmp_path))
    assert re.findall(r"left out (\S+):", caplog.text) == [".draft.txt", "README.md", "scan.pdf"]


def test_a_runs_output_in_the_datas_folder_is_no_data(tmp_path):
    (tmp_path / "rows.jsonl").write_text(JSONL, encoding="utf-8")
    for folder in (tmp_path, tmp_path / "runs" / "a"):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "run.json").write_text('{"format": 1, "recipe": {}}')
        (folder / "metrics.jsonl").write_text('{"step": 1}')
    assert pairs(read(tmp_path)) == pairs(read(tmp_path / "**" / "*.jsonl")) == PAIRS


def test_tabs_without_quoting_keep_their_quotes(tmp_path):
    assert pairs(read(tmp_path / "a.tsv", 'prompt\tresponse\n"Hi" he said\t"Yes"\n')) == [('"Hi" he said', '"Yes"')]


def test_a_text_file_is_a_document_and_a_long_one_is_cut_between_paragraphs(tmp_path, monkeypatch):
    text = "One, two.\n\nThree; four\nand five.\n\nSix."
    assert [sample.text for sample in read(tmp_path / "book.txt", text)] == [text]
    monkeypatch.setattr(readers.text, "DOCUMENT_CHARACTERS", 18)
    found = [(sample.text, sample.record.line) for sample in read(tmp_path / "book.txt")]
    assert found == [("One, two.\n\n", 1), ("Three; four\nand five.\n\n", 3), ("Six.", 6)]


def test_folders_and_globs_give_their_data_files_in_order(tmp_path):
    folder = tmp_path / "set [v2]"
    folder.mkdir()
    for name in ("b.txt", "a.txt", "README.md", ".hidden.txt", "script.py"):
        (folder / name).write_text(name)
    assert [sample.text for sample in read(folder)] == ["a.txt", "b.txt"]
    assert [sample.text for sample in read(folder / "*.txt")] == ["a.txt", "b.txt"]


def test_another_code_page_shows_in_the_warning_and_can_be_named(tmp_path, caplog):
    [sample] = read(tmp_path / "a.csv", "question,answer\nПривет,Да\n".encode("cp1251"))
    assert re.search(r"read as Windows-1252: 'Ïðèâåò,Äà'.*encoding: cp1251", caplog.text)
    assert "Windows-1252" in sample.record.notes[0]
    assert pairs(read(tmp_path / "a.csv", encoding="cp1251")) == [("Привет", "Да")]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("before", [0, 65_535, 300_000])
def test_the_first_accent_may_come_anywhere(tmp_path, encoding, before):
    text = ("word " * 60_000)[:before] + "é costs €5"
    assert [sample.text for sample in read(tmp_path / "a.txt", text.encode(encoding))] == [text]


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
    "mixed.jsonl": (JSONL.encode() * 2000 + JSONL.encode("cp1252"), ":6001: not valid utf-8"),
    "cut.jsonl.gz": (gzip.compress(JSONL.encode())[:-12], ": the data is damaged or cut short"),
    "extra.csv": ("question,answer\na,b\nHi, you,b\n", r":3: 3 cell\(s\), but the header has 2"),
    "short.csv": ("question,answer\na,two\nlines\n", r":3: 1 cell\(s\), but the header has 2"),
    "quote.csv": ('question,answer\na,b\n"open,b\nc,d\n', ':3: a "quote" is not closed'),
    "twice.csv": ("question,answer,answer\na,b,c\n", ":1: two columns are named 'answer'"),
    "headless.csv": ("Hi,Hello\nBye,Goodbye\n", ":2: no layout .* a table has its header"),
    "cut.jsonl.xz": (lzma.compress(JSONL.encode())[:-30], ": the data is damaged or cut short"),
    "cut.jsonl.bz2": (bz2.compress(JSONL.encode())[:-30], ": the data is damaged or cut short"),
    "cut.jsonl.zst": (ZSTD[:-9], ": the data is damaged or cut short"),
    "garbled.jsonl.gz": (gzip.compress(JSONL.encode())[:12] + b"\xff" * 99, ": the data is damaged or cut short"),
    "cut.zip": (zipped({"a.csv": CSV})[:-30], ": not a whole zip archive"),
    "cut.xlsx": (b"PK\x03\x04", ": not a whole workbook"),
    "cut.arrow": (b"ARROW1 and no more", ": not a whole Arrow file"),
    "book.pdf": (b"%PDF", ": not a known kind of data file"),
    "uneven.json": ('{"prompt": ["a", "b"], "response": ["c"]}', ": 'prompt' has 2 entries and 'response' has 1"),
    "stray.json": ('{"prompt": {"0": "a", "note": ""}, "response": {"0": "b"}}', ": 'prompt' has 2 entries"),
    "splits.json": (json.dumps({"train": ROWS, "test": ROWS}), ": 'train' and 'test' each hold rows"),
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
